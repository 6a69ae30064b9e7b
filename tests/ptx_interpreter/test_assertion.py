"""CUDA's device-side assertion, which is the only call that is modelled."""

import shutil
import struct
import subprocess

import pytest

from tests.ptx_interpreter import SCHEDULES, Finding, Kernel, Memory

# An initialiser leaves out the zeros at its end, and the empty string has none at all.
PTX = """
.extern .func __assertfail(.param .b64 message, .param .b64 file, .param .b32 line,
                           .param .b64 function, .param .b64 char_size);
.global .align 1 .b8 $str[4] = {111, 100, 100};
.global .align 1 .b8 $str$1[1];
.global .align 1 .b8 $str$2[5] = {101, 118, 101, 110};
.entry check(.param .u32 culprit) {
  .reg .b32 %r<2>;
  .reg .b64 %d<3>;
  .reg .pred fails, is_odd;
  ld.param.u32 %r0, [culprit];
  setp.eq.u32 fails, %r0, %tid.x;
  and.b32 %r1, %tid.x, 1;
  setp.eq.u32 is_odd, %r1, 1;
  mov.u64 %d0, $str;
  cvta.global.u64 %d0, %d0;
  cvta.global.u64 %d1, $str$1;
  cvta.global.u64 %d2, $str$2;
  selp.b64 %d0, %d0, %d2, is_odd;
  {
    .param .b64 param0;
    st.param.b64 [param0+0], %d0;
    .param .b64 param1;
    st.param.b64 [param1], %d1;
    .param .b32 param2;
    st.param.b32 [param2], 7;
    .param .b64 param3;
    st.param.b64 [param3], 0;
    .param .b64 param4;
    st.param.b64 [param4], 1;
    @fails call __assertfail, (param0, param1, param2, param3, param4);
  }
done:
  ret;
}
"""
FORMS = {
    "predicated": PTX,
    "branch": PTX.replace("@fails call", "@!fails bra done; call"),
    "uniform": PTX.replace("@fails call", "@!fails bra done; call.uni\n"),
    "noreturn": PTX.replace("char_size);", "char_size) .noreturn;"),
    "trap": PTX.replace("done:", "@fails trap;"),
}
CUDA = """
#include <cassert>
extern "C" __global__ void check(int culprit) {
  if (threadIdx.x == culprit) __assert_fail(culprit % 2 ? "odd" : "even", "", 7, "check");
  assert(culprit != 100);
}
"""
NOBODY = 64


def launch(ptx, culprit, **options):
    Kernel(ptx).launch(Memory(), [struct.pack("I", culprit)], grid=1, block=64, **options)


def finding_of(ptx, culprit, **options):
    with pytest.raises(Finding) as caught:
        launch(ptx, culprit, **options)
    return caught.value


def message_of(ptx, culprit, **options):
    finding = finding_of(ptx, culprit, **options)
    assert finding.rule == "assertion", finding
    assert "call" in ptx.splitlines()[finding.line - 1]
    return finding.message.rpartition(": ")[2]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("form", FORMS)
def test_only_a_thread_that_calls_fails_and_with_its_own_message(form, schedule):
    launch(FORMS[form], NOBODY, schedule=schedule)
    assert message_of(FORMS[form], 37, schedule=schedule) == "odd"
    assert message_of(FORMS[form], 6, schedule=schedule) == "even"


@pytest.mark.parametrize(("pointer", "message"), [("$str$1", ""), ("$str$2+1", "ven")])
def test_a_message_goes_from_its_pointer_to_the_first_zero(pointer, message):
    assert message_of(PTX.replace("%d0, $str;", f"%d0, {pointer};"), 1) == message


def test_an_assertion_need_not_wait_for_the_previous_kernel():
    assert message_of(PTX, 1, overlaps_previous=True) == "odd"


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize("arch", [90, 100])  # nvcc has a different back end for each
def test_what_nvcc_emits(arch, tmp_path):
    (tmp_path / "check.cu").write_text(CUDA)
    subprocess.run(["nvcc", "-ptx", f"-arch=sm_{arch}a", "check.cu"], cwd=tmp_path, check=True)
    ptx = (tmp_path / "check.ptx").read_text()
    launch(ptx, NOBODY)
    assert [message_of(ptx, each) for each in (37, 6, 100)] == ["odd", "even", "culprit != 100"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("__assertfail", "other", "a call of anything but"),
        ("call __assertfail", "call (param2), vprintf", "a call of anything but"),
        ("call __assertfail", "call %d0", "a call of anything but"),
        (", param4);", ");", "these arguments"),
        ("(param0,", "(%d0,", "the name"),
        ("[param0+0]", "[param0+4]", "a part of an argument"),
        ("b64 [param0+0], %d0", "b32 [param0], %r0", "a part of an argument"),
        ("[param2]", "[culprit]", "the name"),
        ("$str[4]", "$str[2]", "too long"),
    ],
)
def test_other_calls_are_an_error_even_if_they_never_run(old, new, reason):
    with pytest.raises(Finding, match=rf"\[unsupported\] .*{reason}"):
        Kernel(PTX.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("[param0+0], %d0", "[param0+0], 0", "a message that"),
        ("selp", "ld.global.u8 %r1, [$str]; selp", "an access to"),
        ("selp", "st.u8 [%d0], 0; selp", "an access to"),
    ],
)
def test_strings_serve_only_as_messages_and_nothing_else_does(old, new, reason):
    finding = finding_of(PTX.replace(old, new), 1)
    assert finding.rule == "unsupported"
    assert reason in finding.message
