"""What the symbol checker finds in planted libraries, and what it leaves alone."""

import importlib.metadata
import subprocess
import sys

import pytest
from support.planted import CLEAN, calling, defining, plant, remove_section_headers, weakly_calling

from fp8mm.hygiene import Uninspected, check

ENCODE = "cuTensorMapEncodeTiled"
ORIGIN = "-Wl,-rpath,$ORIGIN"


def found(report):
    assert not report.errors
    return {(finding.category, finding.kind, finding.name) for finding in report.findings}


def nm(*arguments):
    return subprocess.run(["nm", *arguments], capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("driver") / "libcuda.so.1", defining("cuInit"))


def test_clean_library_passes_strict(tmp_path):
    library = plant(tmp_path / "clean.so", CLEAN, "-lm")
    report = check(library, strict=True)
    assert report
    assert (report.libraries, report.findings, report.uninspected) == ([str(library)], [], [])


@pytest.mark.parametrize("form", ["plain", "stripped", "no section headers"])
@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (calling(ENCODE), "undefined"),
        (weakly_calling(ENCODE), "weak"),
        (defining(ENCODE), "exported"),
        ("__attribute__((weak)) " + defining(ENCODE), "exported"),
        (f"void *{ENCODE};", "exported"),
    ],
    ids=["undefined", "weak", "exported", "weak definition", "exported pointer"],
)
def test_driver_symbol_fails(tmp_path, source, kind, form):
    library = plant(tmp_path / "leak.so", source, *(["-s"] if form == "stripped" else []))
    if form == "no section headers":
        remove_section_headers(library)
    assert (ENCODE in nm(library)) == (form == "plain")

    report = check(library)
    assert found(report) == {("driver", kind, ENCODE)}
    assert report.exit_code == 1
    assert not report


def test_clean_library_without_section_headers_passes(tmp_path):
    assert check(remove_section_headers(plant(tmp_path / "clean.so")), strict=True)


def test_leak_in_library_with_no_exports_and_no_section_headers_never_passes(tmp_path):
    # readelf sizes the symbol table from the hash table, which is empty here.
    source = "int cuInit(int); __attribute__((constructor)) static void start(void) { cuInit(0); }"
    assert not check(remove_section_headers(plant(tmp_path / "leak.so", source, "-Wl,--hash-style=gnu")))


def test_hidden_function_with_a_driver_name_passes(tmp_path):
    library = plant(tmp_path / "hidden.so", defining(ENCODE), "-fvisibility=hidden")
    assert ENCODE in nm(library)
    assert check(library, strict=True)


@pytest.mark.parametrize("source", [calling, defining])
def test_lookalike_names_pass(tmp_path, source):
    library = plant(
        tmp_path / "lookalikes.so", source("cuserid", "curl_easy_init", "cupsGetDests", "curs_set", "nvml_open")
    )
    assert found(check(library, strict=True)) == set()


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("libcuda.so.1", "driver"),
        ("libcuda.so", "driver"),
        ("libcuda-0a1b2c3d.so.580.65.06", "driver"),
        ("libnvidia-ml.so.1", "driver"),
        ("libnvidia-ml-0a1b2c3d.so.580.65.06", "driver"),
        ("libnvidia-encode.so.1", "driver"),
        ("libnvidia-ptxjitcompiler.so.1", "driver"),
        ("libnvidia-pkcs11-openssl3.so.580.65.06", "driver"),
        ("libnvidia-nvvm.so.4", "driver"),
        ("libnvcuvid.so.1", "driver"),
        ("libnvoptix.so.1", "driver"),
        ("libcudadebugger.so.1", "driver"),
        ("libEGL_nvidia.so.0", "driver"),
        ("libnvvm.so.4", "runtime"),
        ("libnvidia-container.so.1", None),
        ("libEGL.so.1", None),
        ("libOpenCL.so.1", None),
        ("libcudart-c64a25f3.so.12.3.101", "runtime"),
        ("libnvrtc.so.12", "runtime"),
        ("libnvrtc.alt.so.12", "runtime"),
        ("libcublasLt.so.13", "runtime"),
        ("libnvshmem_host.so.3", "runtime"),
        ("libnvrtc-builtins.so.12.4", "runtime"),
        ("libcurl.so.4", None),
        ("libcuda_helpers.so", None),
    ],
)
def test_needed_library_is_classified_with_no_symbol_to_show_it(tmp_path, name, category):
    library = plant(tmp_path / "user.so", needs=[plant(tmp_path / "elsewhere" / name)])
    assert found(check(library)) == ({(category, "needed", name)} if category else set())


@pytest.mark.parametrize("name", ["nvmlInit_v2", "cuvidCreateDecoder", "NvEncodeAPICreateInstance"])
def test_function_of_another_driver_library_fails(tmp_path, name):
    assert found(check(plant(tmp_path / "user.so", calling(name)))) == {("driver", "undefined", name)}


@pytest.mark.parametrize(
    ("flag", "fails"),
    [
        ("--filter={driver}", True),
        ("--filter=libinner.so", True),
        ("--auxiliary={driver}", False),
        ("--auxiliary=libabsent.so", False),
        ("--auxiliary=libinner.so", True),
    ],
)
def test_verdict_on_a_filter_is_the_loaders(tmp_path, flag, fails):
    driver = plant(tmp_path / "driver" / "libcuda.so.999")  # No machine has this version installed.
    plant(tmp_path / "libinner.so", needs=[driver])
    user = plant(tmp_path / "user.so", CLEAN, ORIGIN, "-Wl," + flag.format(driver=driver.name))
    load = subprocess.run([sys.executable, "-c", f"import ctypes; ctypes.CDLL({str(user)!r})"], capture_output=True)
    assert (load.returncode != 0) == fails
    assert [finding.name for finding in check(user).failures if finding.file == str(user)] == [driver.name] * fails


def test_need_for_driver_is_seen_without_section_headers(tmp_path, libcuda):
    library = remove_section_headers(plant(tmp_path / "user.so", needs=[libcuda]))
    assert found(check(library)) == {("driver", "needed", "libcuda.so.1")}


def test_driver_on_the_search_path_is_not_blamed_for_its_exports(tmp_path, libcuda):
    library = plant(tmp_path / "user.so", CLEAN, f"-Wl,-rpath,{libcuda.parent}", needs=[libcuda])
    assert found(check(library)) == {("driver", "needed", "libcuda.so.1")}


@pytest.mark.parametrize(("tags", "inherited"), [("--disable-new-dtags", True), ("--enable-new-dtags", False)])
def test_rpath_reaches_dependencies_of_dependencies_and_runpath_does_not(tmp_path, libcuda, tags, inherited):
    inner = plant(tmp_path / "libs" / "libinner.so", needs=[libcuda])
    outer = plant(tmp_path / "libs" / "libouter.so", needs=[inner])
    user = plant(tmp_path / "package" / "user.so", CLEAN, ORIGIN + "/../libs", f"-Wl,{tags}", needs=[outer])
    report = check(user)
    assert {finding.file: finding.through for finding in report.failures} == (
        {str(user): ("libouter.so", "libinner.so"), str(outer): ("libinner.so",), str(inner): ()} if inherited else {}
    )
    assert report.uninspected == ([] if inherited else [Uninspected("libinner.so", str(outer))])


def test_bundled_library_is_followed_without_a_search_path(tmp_path, libcuda):
    user = plant(tmp_path / "user.so", needs=[plant(tmp_path / "libs" / "libinner.so", needs=[libcuda])])
    assert (str(user), ("libinner.so",)) in {(finding.file, finding.through) for finding in check(tmp_path).failures}


def test_dependency_cycle_ends(tmp_path, libcuda):
    first = plant(tmp_path / "libfirst.so")
    second = plant(tmp_path / "libsecond.so", CLEAN, ORIGIN, needs=[first, libcuda])
    plant(first, CLEAN, ORIGIN, needs=[second])
    assert [(finding.file, finding.through) for finding in check(first).failures] == [
        (str(first), ("libsecond.so",)),
        (str(second), ()),
    ]


def test_dependency_that_is_not_found_is_listed(tmp_path):
    user = plant(tmp_path / "user.so", needs=[plant(tmp_path / "elsewhere" / "libother.so.2")])
    report = check(user)
    assert report.uninspected == [Uninspected("libother.so.2", str(user))]
    assert f"not inspected: libother.so.2, needed by {user}" in str(report)
    assert report


def test_damaged_dependency_is_an_error(tmp_path):
    other = plant(tmp_path / "libother.so")
    user = plant(tmp_path / "user.so", CLEAN, ORIGIN, needs=[other])
    other.write_bytes(other.read_bytes()[:1000])
    assert check(user).exit_code == 2


@pytest.mark.parametrize("has_sections", [True, False])
def test_shared_cudart_fails_only_strict(tmp_path, has_sections):
    cudart = plant(tmp_path / "toolkit" / "libcudart.so.13", defining("cudaMalloc"), "-Wl,--default-symver")
    user = plant(tmp_path / "user.so", calling("cudaMalloc"), needs=[cudart])
    assert "cudaMalloc@libcudart.so.13" in nm("-D", user)
    if not has_sections:
        remove_section_headers(user)
    assert found(check(user)) == {("runtime", "undefined", "cudaMalloc"), ("runtime", "needed", "libcudart.so.13")}
    assert (check(user).exit_code, check(user, strict=True).exit_code) == (0, 1)


def test_runtime_symbols_are_not_taken_for_the_drivers(tmp_path):
    names = ["cuFileRead", "nvrtcCompileProgram", "cublasLtMatmul", "__cudaRegisterFatBinary"]
    source = calling(*names) + weakly_calling("cudaFree") + defining("cudaMalloc")
    assert found(check(plant(tmp_path / "user.so", source))) == {
        *(("runtime", "undefined", name) for name in names),
        ("runtime", "weak", "cudaFree"),
        ("runtime", "exported", "cudaMalloc"),
    }


def test_runtime_library_and_nvcc_glue_shadow_nothing(tmp_path):
    plant(tmp_path / "libcudart.so.13", defining("cudaMalloc", "__cudaRegisterFatBinary"))
    plant(tmp_path / "kernels.so", defining("__cudaRegisterLinkedBinary_1234_ops_cu"))
    assert found(check(tmp_path, strict=True)) == set()


@pytest.mark.parametrize(
    "name",
    [
        "__cudaRegisterLinkedBinary_1a_ops_cu",
        "__fatbinwrap_1a_ops_cu",
        "_Z21__device_stub__Z3addvv",
        "_Z26__wrapper__device_stub_addIfEvRT_",
    ],
)
def test_generated_symbol_fails_unless_a_library_defines_it(tmp_path, name):
    user = plant(tmp_path / "user.so", calling(name))
    assert found(check(user)) == {("build", "undefined", name)}
    assert check(user).exit_code == check(plant(tmp_path / "weak.so", weakly_calling(name))).exit_code == 1
    plant(tmp_path / "libdevice_link.so", defining(name))
    assert found(check(tmp_path, strict=True)) == set()


def test_function_of_any_toolkit_library_fails_strict(tmp_path):
    names = ["__nvJitLinkCreate_12_4", "nvPTXCompilerCreate", "nvjpeg2kDecode", "nvshmem_malloc", "NVPW_InitializeHost"]
    names += ["cutensornetCreate", "custatevecCreate", "nvtxRangePushA", "cublasDGEMM", "nvfutureCreate", "__nvNewOpen"]
    names += ["cufutureCreate", "cuOptSolve", "NvSciBufModuleOpen", "NVPA_GetProcAddress", "__cu_demangle"]
    names += ["createInferRuntime_INTERNAL", "_ZN6nvcomp10LZ4ManagerC1Ev", "_ZN5cudnn7backend4planEv", "_Z6cuInitj"]
    others = ["nvgBeginPath", "nvlist_alloc", "customAlloc", "CUBLASX", "cupsGetDests", "currentTime", "cuserid"]
    others += ["_ZN6curlpp4Easy7performEv", "_ZN2at4cuda6streamEv"]
    user = plant(tmp_path / "user.so", calling(*names, *others))
    assert found(check(user)) == {("runtime", "undefined", name) for name in names}
    assert (check(user).exit_code, check(user, strict=True).exit_code) == (0, 1)


def test_unknown_name_is_the_projects_own_if_one_of_its_libraries_defines_it(tmp_path):
    plant(tmp_path / "user.so", calling("nvimOpen"))
    plant(tmp_path / "libeditor.so", defining("nvimOpen"))
    assert check(tmp_path, strict=True)


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_search_path_into_the_toolkits_stubs_fails_strict(tmp_path, tags):
    stubs = ["/usr/local/cuda-12.4/lib64/stubs/", "/opt/env/targets/x86_64-linux/lib/stubs", "$ORIGIN/../lib/stubs"]
    stubs += ["/usr/lib/x86_64-linux-gnu/stubs", "/nix/store/a1-cuda_cudart-12.4-stubs/lib"]
    folders = ":".join([*stubs, "$ORIGIN/stubs", "/opt/cuda/stubs/../lib64"])
    user = plant(tmp_path / "user.so", CLEAN, f"-Wl,-rpath,{folders}", f"-Wl,{tags}")
    assert found(check(user)) == {("runtime", "stubs", folder) for folder in stubs}
    assert (check(user).exit_code, check(user, strict=True).exit_code) == (0, 1)


def assert_static_cudart_fails_only_strict(library):
    assert "cuda" not in nm("-D", "--extern-only", library).replace("call_cuda", "")
    assert found(check(library)) == {("runtime", "static", "libcudart_static.a")}
    assert (check(library).exit_code, check(library, strict=True).exit_code) == (0, 1)


def test_planted_static_cudart_fails_only_strict(tmp_path):
    source = defining("cudaMalloc", "__cudaRegisterFatBinary")
    assert_static_cudart_fails_only_strict(plant(tmp_path / "static.so", source, "-fvisibility=hidden"))


def test_real_static_cudart_fails_only_strict(tmp_path):
    distributions = importlib.metadata.distributions(name="nvidia-cuda-runtime-cu12")
    archives = [file for wheel in distributions for file in wheel.files if file.name == "libcudart_static.a"]
    if not archives:
        pytest.skip("needs libcudart_static.a from nvidia-cuda-runtime-cu12")
    assert_static_cudart_fails_only_strict(plant(tmp_path / "static.so", calling("cudaMalloc"), archives[0].locate()))


@pytest.mark.parametrize(
    ("allow", "left"),
    [
        ("cuGL*", {"cuInit", "libcuda.so.1"}),
        (["cuInit", "libcuda.so*"], {"cuGLGetDevices"}),
        ("cu", {"cuGLGetDevices", "cuInit", "libcuda.so.1"}),
        ("plugin.so", set()),
        ("*/optional/*", set()),
    ],
)
def test_allow_matches_symbols_libraries_and_files(tmp_path, libcuda, allow, left):
    library = plant(tmp_path / "optional" / "plugin.so", calling("cuInit", "cuGLGetDevices"), needs=[libcuda])
    report = check(library, allow=allow)
    assert {finding.name for finding in report.failures} == left
    assert len(report.allowed) == 3 - len(left)
    assert report.exit_code == (1 if left else 0)
