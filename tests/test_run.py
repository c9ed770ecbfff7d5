"""`hrx run`, as a user runs it."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
import torch

import hrx_runtime as hrx
from hrx_runtime.cli import main
from hrx_runtime.run import command

STAND_INS = Path(command.__file__).with_name("stand_ins")

ATTENDS = """
    import torch
    from torch.nn.functional import scaled_dot_product_attention
    x = torch.randn(1, 2, 20, 32).half()
    scaled_dot_product_attention(x, x, x)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(source, *arguments):
        Path("program.py").write_text(textwrap.dedent(source))
        with pytest.raises(SystemExit) as exit:
            main(["run", *arguments])
        return exit.value.code, *capfd.readouterr()

    return run


def test_the_report_covers_child_processes_and_a_program_that_fails(run):
    source = f"""{ATTENDS}
    import subprocess, sys
    scaled_dot_product_attention(x, x, x, dropout_p=0.1)
    if sys.argv[1:] != ["child"]:
        subprocess.run([sys.executable, __file__, "child"], check=True)
        raise RuntimeError("the program's own")
    """
    status, _, errors = run(source, "--simulator", "program.py")
    assert status == 1
    assert "RuntimeError: the program's own" in errors
    assert errors.endswith(
        "hrx: 2 attention calls ran on the kernels, and 2 were left to torch\n  2 x dropout is asked for\n"
    )


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]], ids=["script", "module"])
def test_a_program_starts_as_python_would_start_it(run, program):
    source = """
    import sys
    print(__name__, sys.argv[1:], {"torch", "numpy"} & set(sys.modules))
    sys.exit(7)
    """
    status, printed, errors = run(source, *program, "-m", "--simulator", "-h", "a b")
    assert (status, printed) == (7, "__main__ ['-m', '--simulator', '-h', 'a b'] set()\n")
    assert "never imported torch" in errors


def test_the_cpu_is_left_to_torch_and_the_users_own_sitecustomize_still_runs(run, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, printed, errors = run(ATTENDS, "program.py")
    assert (status, printed) == (0, "mine\n")
    assert errors.endswith("  1 x the tensors are on the CPU\n")


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]], ids=["script", "module"])
def test_a_python_that_ignores_pythonpath(run, monkeypatch, tmp_path, program):
    """A `._pth` file makes it so, as in ComfyUI's portable Python."""
    (tmp_path / "python").symlink_to(sys.executable)
    (tmp_path / "python._pth").write_text("\n".join([".", *sys.path, "import site"]))
    (tmp_path / "sitecustomize.py").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    source = f"{ATTENDS}\n    import sys; print(__name__, sys.argv[1:], sys.flags.isolated)"
    status, printed, errors = run(source, "--simulator", *program, "-m")
    assert (status, printed) == (0, "__main__ ['-m'] 1\n"), errors
    assert "hrx: 1 attention calls ran on the kernels" in errors


def test_a_killed_program_gives_the_shells_status(run):
    status, _, errors = run("import os, torch; os.kill(os.getpid(), 9)", "program.py")
    assert status == 137
    assert "not counted: 1 of its processes" in errors


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "no program"), (["nothing.py"], "no script 'nothing.py'")]
)
def test_a_missing_program(arguments, message, capsys):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("installed", [False, True])
def test_flash_attn_is_served_only_where_it_is_absent(tmp_path, installed):
    """Without site-packages, which may hold the real one."""
    (tmp_path / "hrx_runtime.py").touch()
    if installed:
        (tmp_path / "flash_attn.py").touch()
    source = "import sitecustomize, importlib.util; print(importlib.util.find_spec('flash_attn').origin)"
    path = {"PYTHONPATH": os.pathsep.join(map(str, [command.BOOT_FOLDER, tmp_path]))}
    found = subprocess.check_output([sys.executable, "-S", "-c", source], env=os.environ | path, text=True)
    assert Path(found.strip()).is_relative_to(tmp_path if installed else STAND_INS)


def test_transformers_and_diffusers_accept_the_stand_in(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    source = """
    import importlib.metadata, torch
    from transformers.utils import import_utils
    from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
    from transformers.modeling_flash_attention_utils import lazy_import_flash_attention
    from flash_attn.bert_padding import pad_input, unpad_input

    import_utils.is_torch_cuda_available = lambda: True  # it looks for the package only if there is a GPU
    x = torch.randn(1, 20, 2, 32).half()
    out = dispatch_attention_fn(x, x, x, backend=AttentionBackendName.FLASH)
    assert torch.equal(out, lazy_import_flash_attention("flash_attention_2")[0][0](x, x, x))
    print(importlib.metadata.version("flash_attn"))
    """
    status, printed, errors = run(source, "program.py")
    assert (status, printed) == (0, "2.8.3+hrx\n"), errors
    assert "2 attention calls ran on the kernels" in errors


def stand_in(name):
    spec = importlib.util.spec_from_file_location(name, STAND_INS / "flash_attn" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window_size": (3, 1), "softmax_scale": 0.3}, {"alibi_slopes": torch.rand(2, 4)}],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize("packed", [False, True])
def test_the_stand_in_leaves_dropout_to_torch_with_the_same_meaning(options, packed):
    args, name = [torch.randn(2, 7, 4, 32), *torch.randn(2, 2, 11, 2, 32)], "flash_attn_func"
    if packed:
        offsets = torch.tensor([[0, 5, 14], [0, 9, 22]]).int()
        args, name = [*(x.flatten(0, 1) for x in args), *offsets, 9, 13], "flash_attn_varlen_func"
    function, expected = getattr(stand_in("flash_attn_interface"), name), getattr(hrx, name)(*args, **options)
    with hrx.enable(simulator=True) as switch:
        assert torch.equal(function(*args, **options), expected)
        assert function(args[0].clone().requires_grad_(), *args[1:], **options).requires_grad
        out = function(*args, dropout_p=1e-12, **options)
    assert (switch.taken, list(switch.left)) == (2, ["dropout is asked for"])
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-5)
    with pytest.raises(ValueError, match="have no dropout"):
        function(*args, dropout_p=0.1, softcap=5.0, **options)


def test_the_stand_ins_padding_helpers():
    padding, x, mask = stand_in("bert_padding"), torch.randn(2, 3, 4), torch.tensor([[0, 1, 1], [1, 0, 0]])
    tokens, places, offsets, longest, lengths = padding.unpad_input(x, mask)
    assert (places.tolist(), offsets.tolist(), longest, lengths.tolist()) == ([1, 2, 3], [0, 2, 3], 2, [2, 1])
    assert torch.equal(padding.pad_input(tokens, places, 2, 3), x * mask[..., None])
