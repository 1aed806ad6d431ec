//! Generates the bindings from the system's headers. Nothing is linked.

use std::path::Path;

use bindgen::callbacks::{IntKind, ParseCallbacks};

const MISSING: &str = "the `ofi` feature needs libfabric's headers: install libfabric-dev and libclang-dev \
    (libfabric-devel and clang-devel on Red Hat), or name another libfabric in PKG_CONFIG_PATH";

/// Gives every macro one type, whatever its value in this version of the headers.
#[derive(Debug)]
struct WideMacros;

impl ParseCallbacks for WideMacros {
    fn int_macro(&self, _name: &str, _value: i64) -> Option<IntKind> {
        Some(IntKind::U64)
    }
}

fn main() {
    let Ok(package) = pkg_config::Config::new().cargo_metadata(false).env_metadata(true).probe("libfabric") else {
        return println!("cargo::error={MISSING}");
    };
    let generated = bindgen::builder()
        .header("wrapper.h")
        .clang_args(package.include_paths.iter().map(|folder| format!("-I{}", folder.display())))
        .allowlist_function("fi_(version|getinfo|freeinfo|dupinfo|fabric|open|strerror)")
        .allowlist_type("fi_.*|fid.*")
        .allowlist_var("FI_.*")
        .dynamic_library_name("Library")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .parse_callbacks(Box::new(WideMacros))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate();
    let target = Path::new(&std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("libfabric.rs");
    match generated {
        Ok(bindings) => bindings.write_to_file(target).expect("OUT_DIR is writable"),
        Err(cause) => println!("cargo::error={MISSING} ({})", cause.to_string().trim()),
    }
}
