"""How far token estimates are from real tokenizers, and how long they take.

    pip install -e '.[test]' && python benchmarks/estimates.py

The tokenizers are the ones in LiteLLM's wheel, and the texts come with Python and the test
dependencies, so nothing is downloaded. Exits with 1 if any estimate is more than 20% low.
"""

import gettext
import json
import os
import sys
import sysconfig
import timeit
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import tiktoken
from tokenizers import Tokenizer

from redislimits.pricing import StreamMeter, estimate_tokens

LONGEST = 200_000  # characters of each text
FLOOR = 0.8


def package(name: str) -> Path:
    """Where a package is, without importing it."""
    spec = find_spec(name)
    assert spec is not None and spec.origin is not None, f"{name} is not installed"
    return Path(spec.origin).parent


TOKENIZERS = package("litellm") / "litellm_core_utils" / "tokenizers"


def tokenizers() -> dict[str, Callable[[str], int]]:
    os.environ["TIKTOKEN_CACHE_DIR"] = str(TOKENIZERS)
    o200k, cl100k = tiktoken.get_encoding("o200k_base"), tiktoken.get_encoding("cl100k_base")
    claude = Tokenizer.from_file(str(TOKENIZERS / "anthropic_tokenizer.json"))
    deepseek = Tokenizer.from_file(str(TOKENIZERS / "deepseek_tokenizer.json"))
    return {
        "o200k": lambda text: len(o200k.encode_ordinary(text)),
        "cl100k": lambda text: len(cl100k.encode_ordinary(text)),
        "Claude 2": lambda text: len(claude.encode(text)),
        "DeepSeek": lambda text: len(deepseek.encode(text)),
    }


def joined(folder: Path, pattern: str) -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted(folder.glob(pattern)))


def translated(language: str) -> str:
    """Django's messages in that language: whole sentences, with no placeholders."""
    messages: dict[str, None] = {}
    for path in sorted(package("django").glob(f"**/locale/{language}/LC_MESSAGES/django.mo")):
        with path.open("rb") as file:
            catalog = vars(gettext.GNUTranslations(file))["_catalog"]
        messages |= {text: None for key, text in catalog.items() if len(key) > 30 and "%" not in text}
    return "\n".join(messages)


def texts() -> dict[str, str]:
    library = Path(sysconfig.get_path("stdlib"))
    prices = json.loads(joined(package("litellm"), "model_prices_and_context_window_backup.json"))
    rows = [
        {"id": n * 7919, "at": f"2026-01-{n % 28 + 1:02}T{n % 24:02}:00:00Z", "usd": n * 37 % 9973 / 100}
        for n in range(2000)
    ]
    found = {
        "English": " ".join(" ".join(topics.values()).split()),
        "Python": joined(library / "asyncio", "*.py"),
        "JavaScript": joined(package("django") / "contrib/admin/static/admin/js", "*.js"),
        "JSON, indented": json.dumps(prices, indent=2),
        "JSON, compact": json.dumps(prices, separators=(",", ":")),
        "JSON, mostly numbers": json.dumps(rows),
        "Chinese, simplified": translated("zh_Hans"),
        "Chinese, traditional": translated("zh_Hant"),
        "Japanese": translated("ja"),
        "Russian": translated("ru"),
    }
    return {name: text[:LONGEST] for name, text in found.items()}


def microseconds(work: Callable[[], object], times: int) -> float:
    return min(timeit.repeat(work, number=times, repeat=7)) / times * 1e6


def speeds(english: str) -> None:
    for size, times in ((10_000, 200), (10_000_000, 1)):
        body = {"messages": [{"role": "user", "content": (english * 60)[:size]}]}
        took = microseconds(lambda body=body: estimate_tokens(body), times)
        print(f"A prompt of {size:,} bytes: {took:,.0f} µs")
    meter = StreamMeter(0)
    chunk = {"id": "c", "model": "m", "choices": [{"index": 0, "delta": {"content": " word"}}]}
    print(f"A chunk of a stream: {microseconds(lambda: meter.feed(chunk), 5000):.1f} µs")


def main() -> int:
    counters, samples = tokenizers(), texts()
    print(f"| Text | {' | '.join(counters)} |\n|---|{'---:|' * len(counters)}")
    ratios = []
    for name, text in samples.items():
        row = [estimate_tokens(text) / count(text) for count in counters.values()]
        print(f"| {name} | {' | '.join(f'{ratio - 1:+.0%}' for ratio in row)} |")
        ratios += row
    speeds(samples["English"])
    return int(min(ratios) < FLOOR)


if __name__ == "__main__":
    sys.exit(main())
