"""Highway's headers, under a name of their own: the Highway that TensorFlow 2.20 declares is too old."""

load("@bazel_tools//tools/build_defs/repo:http.bzl", "http_archive")

def model_modifier_highway():
    http_archive(
        name = "model_modifier_highway",
        build_file_content = """
cc_library(
    name = "headers",
    includes = ["."],
    textual_hdrs = glob(["hwy/**/*.h"]),
    visibility = ["//visibility:public"],
)
""",
        sha256 = "07b3c1ba2c1096878a85a31a5b9b3757427af963b1141ca904db2f9f4afe0bc2",
        strip_prefix = "highway-1.3.0",
        urls = ["https://github.com/google/highway/archive/refs/tags/1.3.0.tar.gz"],
    )
