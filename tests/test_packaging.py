"""The wheel, and `shardwise init` from it."""

import shutil
import subprocess
import sys
import zipfile

from launching import BIN, ROOT, contents, launcher, succeed, summary


def test_a_wheel_s_init_gives_a_folder_where_the_first_command_works(tmp_path):
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "my project"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    succeed(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    shutil.rmtree(source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"shardwise"}
        wheel.extractall(site)

    installed = {"PYTHONPATH": str(site)}
    assert str(site) in succeed(sys.executable, "-c", "import shardwise; print(shardwise.__file__)", **installed)
    succeed(BIN / "shardwise", "init", project, cwd=tmp_path, **installed)
    for folder in ("recipes", "accelerate_configs", "ds_configs", "cluster", "sweeps"):
        shipped = {
            path.relative_to(ROOT): data for path, data in contents(ROOT / folder).items() if path.suffix != ".pyc"
        }
        assert {path.relative_to(project): data for path, data in contents(project / folder).items()} == shipped
    recipe = ["recipes/tfno.py", "--config", "recipes/configs/tfno/tiny.yaml"]
    succeed(*launcher("fsdp.yaml"), *recipe, cwd=project, **installed)
    assert summary(next((project / "runs").iterdir()))["backend"] == "fsdp"


def test_init_never_overwrites_an_edit(tmp_path):
    init = [BIN / "shardwise", "init", tmp_path]
    for _ in range(2):
        subprocess.run(init, check=True, capture_output=True)
    (tmp_path / "recipes/tfno.py").write_text("mine")
    refusal = subprocess.run(init, capture_output=True, text=True, check=False)
    assert refusal.returncode == 1
    assert "tfno.py" in refusal.stderr
    assert (tmp_path / "recipes/tfno.py").read_text() == "mine"
