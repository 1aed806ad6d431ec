//! This host's RDMA devices, as sysfs describes them.

use std::fs;
use std::path::Path;

/// An RDMA device that has an active port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RdmaDevice {
    /// Its name, as `mlx5_0`.
    pub name: String,
    /// False for a device that software emulates, such as Soft-RoCE.
    pub is_hardware: bool,
    /// True for InfiniBand and RoCE, and false for iWARP, EFA and usNIC.
    pub is_channel_adapter: bool,
}

/// The RDMA devices of this host that have an active port.
pub fn list_active_rdma_devices() -> Vec<RdmaDevice> {
    list_active_devices_in(Path::new("/sys/class/infiniband"))
}

fn list_active_devices_in(class_directory: &Path) -> Vec<RdmaDevice> {
    let list = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    // These files hold a number and its name, as "4: ACTIVE".
    let has_value = |file: &Path, value: &str| fs::read_to_string(file).is_ok_and(|text| text.trim() == value);
    let describe = |entry: fs::DirEntry| {
        let path = entry.path();
        list(&path.join("ports")).any(|port| has_value(&port.path().join("state"), "4: ACTIVE")).then(|| RdmaDevice {
            name: entry.file_name().to_string_lossy().into_owned(),
            is_hardware: path.join("device").exists(),
            is_channel_adapter: has_value(&path.join("node_type"), "1: CA"),
        })
    };
    list(class_directory).filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_devices_with_an_active_port_are_listed() {
        let class_directory = std::env::temp_dir().join(format!("polyrail-devices-{}", std::process::id()));
        for (name, node_type, port_states, is_hardware) in [
            ("down", "1: CA", ["1: DOWN", "2: INIT"], true),
            ("emulated", "1: CA", ["4: ACTIVE", "1: DOWN"], false),
            ("infiniband", "1: CA", ["1: DOWN", "4: ACTIVE"], true),
            ("iwarp", "4: RNIC", ["4: ACTIVE", "4: ACTIVE"], true),
        ] {
            let device = class_directory.join(name);
            for (index, state) in port_states.into_iter().enumerate() {
                let port = device.join(format!("ports/{}", index + 1));
                fs::create_dir_all(&port).unwrap();
                fs::write(port.join("state"), format!("{state}\n")).unwrap();
            }
            fs::write(device.join("node_type"), format!("{node_type}\n")).unwrap();
            if is_hardware {
                fs::create_dir_all(device.join("device")).unwrap();
            }
        }
        let devices = list_active_devices_in(&class_directory);
        fs::remove_dir_all(&class_directory).unwrap();
        let mut found: Vec<_> = devices.iter().map(|it| (&*it.name, it.is_hardware, it.is_channel_adapter)).collect();
        found.sort_unstable();
        assert_eq!(found, [("emulated", false, true), ("infiniband", true, true), ("iwarp", true, false)]);
    }
}
