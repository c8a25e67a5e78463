"""An hour of real requests: Azure's 2023 conversation trace.

From Azure/AzurePublicDataset (CC BY 4.0); Patel et al., "Splitwise", ISCA 2024.
"""

import csv
from datetime import datetime

from redislimits import Price, Usage
from tests.shared_data import shared_file

PRICES = {"m": Price(input="2.50", output=10)}


def requests():
    with shared_file("azure-llm-conv-2023.csv").open(newline="") as file:
        return [
            (
                datetime.fromisoformat(row["TIMESTAMP"][:23] + "Z"),
                Usage(int(row["ContextTokens"]), int(row["GeneratedTokens"])),
            )
            for row in csv.DictReader(file)
        ]
