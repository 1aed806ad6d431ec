//! Generates the bindings from the system's headers. Nothing is linked.

use std::path::Path;

const MISSING: &str = "the `ucx` feature needs UCX's headers: install libucx-dev and libclang-dev \
    (ucx-devel and clang-devel on Red Hat), or name another UCX in PKG_CONFIG_PATH";

/// Only what every version since 1.13 exports, so that a build against newer headers runs on an older library.
const FUNCTIONS: [&str; 9] = [
    "ucs_(status_string|log_push_handler)",
    "ucp_(get_version|init_version|cleanup|request_free|request_check_status)",
    "ucp_config_(read|modify|release)",
    "ucp_worker_(create|destroy|progress|arm|get_efd|get_address|release_address|set_am_recv_handler)",
    "ucp_ep_(create|flush_nbx|close_nbx|rkey_unpack)",
    "ucp_am_(send_nbx|recv_data_nbx)",
    "ucp_(get|put)_nbx",
    "ucp_mem_(map|unmap)",
    "ucp_rkey_(pack|buffer_release|destroy)",
];

fn main() {
    let mut search = pkg_config::Config::new();
    let Ok(ucx) = search.atleast_version("1.13").cargo_metadata(false).env_metadata(true).probe("ucx") else {
        return println!("cargo::error={MISSING}");
    };
    let headers = bindgen::builder()
        .header("wrapper.h")
        .clang_args(ucx.include_paths.iter().map(|folder| format!("-I{}", folder.display())))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()));
    let wanted = headers.allowlist_function(FUNCTIONS.join("|")).allowlist_type("ucp_.*").allowlist_var("UCP_.*");
    let styled = wanted.prepend_enum_name(false).derive_default(true).generate_comments(false).layout_tests(false);
    let folder = std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    match styled.dynamic_library_name("Library").dynamic_link_require_all(true).generate() {
        Ok(bindings) => bindings.write_to_file(Path::new(&folder).join("ucp.rs")).expect("OUT_DIR is writable"),
        Err(cause) => println!("cargo::error={MISSING} ({})", cause.to_string().trim()),
    }
}
