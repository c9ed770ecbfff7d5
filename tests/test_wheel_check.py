"""The last step of `scripts/build-wheels`."""

import json
import re
from zipfile import ZipFile

import check_wheels
import pytest

TABLE = {"rope": {"gfx11": {}}, "hopper": {"nvidia": {}}}
LINUX, WINDOWS = "manylinux_2_34_x86_64", "win_amd64"


@pytest.fixture
def check(tmp_path):
    def check(system, without=None, contents=""):
        wheel = tmp_path / f"hrx_runtime-1.0-cp313-cp313-{system}.whl"
        with ZipFile(wheel, "w") as archive:
            archive.writestr("hrx_runtime/kernels/instances.json", json.dumps(TABLE))
            for name in set(check_wheels.wanted_files(wheel, TABLE)) - {f"hrx_runtime/{without}"}:
                archive.writestr(name, contents)
        check_wheels.check(wheel)

    return check


@pytest.mark.parametrize(
    ("system", "needed"),
    [
        (WINDOWS, "_native.cp313-win_amd64.pyd"),
        (WINDOWS, "kernels/simulator.dll"),
        (WINDOWS, "run/stand_ins/flash_attn.egg-info/PKG-INFO"),
        (LINUX, "_native.cpython-313-x86_64-linux-gnu.so"),
        (LINUX, "kernels/gfx12-generic/rope.hsaco"),
    ],
)
def test_a_whole_wheel_passes_and_a_missing_file_is_named(check, system, needed):
    check(system)
    with pytest.raises(SystemExit, match=f"lacks 1 files: hrx_runtime/{re.escape(needed)}$"):
        check(system, without=needed)


def test_a_library_may_not_search_the_build_folder(check):
    check(LINUX, contents="$ORIGIN")
    with pytest.raises(SystemExit, match="may look for libraries there"):
        check(LINUX, contents=f"$ORIGIN:{check_wheels.BUILD_FOLDER}/tools/lib")
