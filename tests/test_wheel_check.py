"""The last step of `scripts/build-wheels`."""

import json
import re
from zipfile import ZipFile

import check_wheels
import pytest

TABLE = {"rope": {"gfx11": {}}, "hopper": {"nvidia": {}}}


@pytest.mark.parametrize(
    ("system", "needed"),
    [
        ("win_amd64", "_native.cp313-win_amd64.pyd"),
        ("win_amd64", "kernels/simulator.dll"),
        ("win_amd64", "run/stand_ins/flash_attn-2.8.3+hrx.dist-info/METADATA"),
        ("manylinux_2_34_x86_64", "_native.cpython-313-x86_64-linux-gnu.so"),
        ("manylinux_2_34_x86_64", "kernels/gfx12-generic/rope.hsaco"),
    ],
)
def test_a_whole_wheel_passes_and_a_missing_file_is_named(tmp_path, system, needed):
    wheel = tmp_path / f"hrx_runtime-1.0-cp313-cp313-{system}.whl"

    def check(names):
        with ZipFile(wheel, "w") as archive:
            archive.writestr("hrx_runtime/kernels/instances.json", json.dumps(TABLE))
            for name in names:
                archive.writestr(name, "")
        check_wheels.check(wheel)

    whole = set(check_wheels.wanted_files(wheel, TABLE))
    check(whole)
    with pytest.raises(SystemExit, match=f"lacks 1 files: hrx_runtime/{re.escape(needed)}$"):
        check(whole - {f"hrx_runtime/{needed}"})
