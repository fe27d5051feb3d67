# BertOp as a static library for TensorFlow Serving. docs/deployment.md has the steps.
# This mirrors CMakeLists.txt, and tests/deploy/test_serving.py checks that it does.

AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mf16c"]
AVX512 = AVX2 + ["-mavx512f", "-mavx512cd", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
VNNI = AVX512 + ["-mavx512vnni", "-DMM_INT8_DOT"]
BF16 = VNNI + ["-mavx512bf16", "-DMM_BFLOAT16_DOT"]

# The kernels are compiled once for each of these instruction sets, and one is picked at run time.
PATHS = {
    "x86_64": {
        "baseline": ["-march=x86-64"],
        "avx2": AVX2,
        "avx2_zen": AVX2 + ["-DMM_WINOGRAD"],
        "avx_vnni": AVX2 + ["-mavxvnni", "-DMM_INT8_DOT"],
        "avx512": AVX512,
        "avx512_vnni": VNNI,
        "avx512_bf16": BF16,
        "avx512_zen": BF16 + ["-DMM_WINOGRAD"],
        "amx": BF16 + ["-mamx-tile", "-mamx-int8", "-mamx-bf16", "-DMM_AMX"],
    },
    "aarch64": {
        "baseline": ["-march=armv8-a"],
        "neon_dot": ["-march=armv8.2-a+dotprod", "-DMM_INT8_DOT"],
        "neon_bf16": ["-march=armv8.2-a+dotprod+bf16+i8mm", "-DMM_INT8_DOT", "-DMM_BFLOAT16_DOT", "-DMM_ARM_MATRIX"],
    },
}

COPTS = ["-I" + package_name() + "/csrc", "-std=c++20", "-O3", "-fno-math-errno"]

PATH_COPTS = COPTS + [
    "-ffp-contract=off",
    "-DHWY_COMPILE_ONLY_STATIC",
    "-DHWY_DISABLE_PCLMUL_AES",
    "-DHWY_IS_DEBUG_BUILD=0",
]

[
    cc_library(
        name = "path_%s_%s" % (cpu, path),
        srcs = ["csrc/kernels/path.cc"],
        copts = PATH_COPTS + ["-DMM_PATH=" + path] + flags,
        target_compatible_with = ["@platforms//cpu:" + cpu],
        textual_hdrs = glob(["csrc/kernels/*.h"]),
        deps = ["@model_modifier_highway//:headers"],
    )
    for cpu, paths in PATHS.items()
    for path, flags in paths.items()
]

cc_library(
    name = "bert_op",
    srcs = glob(
        ["csrc/%s/*.%s" % (folder, kind) for folder in ["kernels", "description", "encoder", "op"] for kind in ["cc", "h"]],
        exclude = ["csrc/kernels/path.cc", "csrc/kernels/*-inl.h"],
    ),
    copts = COPTS,
    linkopts = ["-pthread"],
    visibility = ["//visibility:public"],
    deps = [
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/strings",
        "@nlohmann_json_lib//:nlohmann_json",
        "@org_tensorflow//tensorflow/core:core_cpu",
        "@org_tensorflow//tensorflow/core:framework",
        "@org_tensorflow//tensorflow/core:lib",
        "@org_tensorflow//tensorflow/core:protos_all_cc",
    ] + select({
        "@platforms//cpu:" + cpu: [":path_%s_%s" % (cpu, path) for path in paths]
        for cpu, paths in PATHS.items()
    }),
    # Nothing refers to the op: it registers itself when the server starts.
    alwayslink = True,
)
