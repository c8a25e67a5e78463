import subprocess
import sys
import zipfile

from tests.docs.pages import ROOT


def test_a_wheel_built_from_the_sdist_has_the_lua_and_the_notice_and_runs(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = set(wheel.namelist())
    lua = {f"redislimits/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "lua").rglob("*.lua")}
    assert lua | {"redislimits/py.typed", "redislimits/web/spending-notice.js"} <= packed

    program = """
import redislimits as r
print(r.__file__, r.Limiter("memory://", [r.Total(usd=5)]).charge(usd=2)["total"].remaining_usd)
"""
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path / "site", text=True)
    assert said == f"{tmp_path / 'site' / 'redislimits' / '__init__.py'} 3.00\n"
