//! What the rail asks of UCX, where the user's `UCX_*` variables ask nothing.

use std::path::Path;
use std::time::Duration;

use polyrail_fabric::RdmaDevice;

/// The first version whose default protocols are the second generation, and whose only registration cache is UCP's.
pub(crate) const PROTOCOLS_V2: (u32, u32) = (1, 16);
/// The first version that takes a transport's option with its prefix. Older ones take it only without.
const PREFIXED_OPTIONS: (u32, u32) = (1, 17);
/// On RDMA, UCX registers no shorter buffer. Every frame is shorter.
pub(crate) const ZERO_COPY_THRESHOLD: usize = 32 << 10;
/// Each transport that has gets and puts in hardware, with its aliases.
const RMA_TRANSPORTS: [&[&str]; 3] =
    [&["ib", "rc", "rc_v", "rc_verbs"], &["ib", "rc", "rc_x", "rc_mlx5"], &["ib", "dc", "dc_x", "dc_mlx5"]];
/// Each other transport that runs on an RDMA device.
const DATAGRAM_TRANSPORTS: [&[&str]; 3] =
    [&["ib", "ud", "ud_v", "ud_verbs"], &["ib", "ud", "ud_x", "ud_mlx5"], &["ib", "srd"]];

/// The job as far as it bears on UCX's configuration.
pub(crate) struct Wishes<'a> {
    /// What follows `ucx:` in `POLYRAIL_TRANSPORT`.
    pub(crate) argument: Option<&'a str>,
    pub(crate) one_host: bool,
    pub(crate) peer_timeout: Duration,
    /// This host's devices that have an active port.
    pub(crate) rdma_devices: &'a [RdmaDevice],
    /// The version of the library.
    pub(crate) version: (u32, u32),
}

/// What the wishes and the user's variables come to.
pub(crate) struct Options {
    /// The name and value of each option that the rail sets.
    pub(crate) to_set: Vec<(String, String)>,
    /// The lists that are in force, whoever set them.
    transports: String,
    devices: String,
    /// Whether UCX may use an RDMA device, and so pins the memory that it registers.
    pub(crate) uses_rdma: bool,
    /// Whether such a device does gets and puts.
    pub(crate) uses_rma: bool,
}

impl Options {
    /// `variable` looks up the environment.
    pub(crate) fn new(wishes: &Wishes<'_>, variable: impl Fn(&str) -> Option<String>) -> Self {
        let words = wishes.argument.into_iter().flat_map(|list| list.split(',')).map(str::trim);
        let (devices, transports): (Vec<&str>, Vec<&str>) = words.partition(|word| is_device(word));
        let user_devices = variable("UCX_NET_DEVICES");
        let names_rdma_port = user_devices.as_ref().unwrap_or(&devices.join(",")).contains(':');

        let user_transports = variable("UCX_TLS");
        let requested = user_transports.clone().unwrap_or_else(|| transports.join(",").to_lowercase());
        let transports = exclude_unnamed_tcp(requested, wishes.one_host && !names_rdma_port);
        let mut to_set = Vec::new();
        to_set.extend((user_transports.as_ref() != Some(&transports)).then(|| ("TLS".into(), transports.clone())));

        // UCX's TCP transport listens on every interface that it may use.
        let allows_tcp = allows(&transports, &["tcp"]);
        let devices = user_devices.unwrap_or_else(|| {
            let devices =
                if wishes.one_host && devices.is_empty() && allows_tcp { "lo".into() } else { devices.join(",") };
            to_set.extend((!devices.is_empty()).then(|| ("NET_DEVICES".into(), devices.clone())));
            devices
        });
        let allows_any = |list: &[&[&str]]| list.iter().any(|names| allows(&transports, names));
        let mut usable_devices = wishes.rdma_devices.iter().filter(|device| allows(&devices, &[&device.name]));
        let uses_rma = allows_any(&RMA_TRANSPORTS) && usable_devices.clone().any(|device| device.is_channel_adapter);
        let uses_rdma = uses_rma || (allows_any(&DATAGRAM_TRANSPORTS) && usable_devices.next().is_some());

        // UCX warns of an option that nothing uses.
        let mut prefer = |prefix: &str, option: &str, value: String| {
            if [prefix, ""].iter().all(|prefix| variable(&format!("UCX_{prefix}{option}")).is_none()) {
                let prefix = if wishes.version >= PREFIXED_OPTIONS { prefix } else { "" };
                to_set.push((format!("{prefix}{option}"), value));
            }
        };
        prefer("", "KEEPALIVE_INTERVAL", format!("{}ms", (wishes.peer_timeout / 4).as_millis().max(1)));
        if allows_shared_memory(&transports) {
            // Without it an endpoint that reports failures avoids shared memory.
            prefer("", "MM_ERROR_HANDLING", "y".into());
        }
        if allows_tcp {
            // A blocking `connect` to an unreachable host would stall the rank for minutes.
            prefer("TCP_", "CONN_NB", "y".into());
        }
        if uses_rdma {
            prefer("", "ZCOPY_THRESH", ZERO_COPY_THRESHOLD.to_string());
            if kernel_copies_on_fork() {
                // Otherwise a forked child lacks every page that is registered, and so parts of its heap.
                prefer("IB_", "FORK_INIT", "n".into());
            }
            // A cache outlives regions, and transfers stale pages after a range is remapped by a raw system call.
            prefer("", "RCACHE_ENABLE", "n".into());
            if wishes.version < PROTOCOLS_V2 && variable("UCX_RCACHE_ENABLE").is_none_or(|it| it.starts_with('n')) {
                prefer("IB_", "REG_METHODS", "direct".into());
            }
        }
        Self { to_set, transports, devices, uses_rdma, uses_rma }
    }

    pub(crate) fn allow_tcp(&self) -> bool {
        allows(&self.transports, &["tcp"])
    }

    pub(crate) fn allow_shared_memory(&self) -> bool {
        allows_shared_memory(&self.transports)
    }

    /// Whether they keep UCX off every network.
    pub(crate) fn are_only_shared_memory(&self) -> bool {
        let local = ["self", "sm", "shm", "mm", "posix", "sysv", "cma", "knem", "xpmem"];
        self.transports.split(',').all(|name| local.contains(&name.trim()))
    }

    pub(crate) fn allow_device(&self, name: &str) -> bool {
        allows(&self.devices, &[name])
    }
}

/// Whether `fork` gives the child its own copy of pinned pages, so that the parent's registrations stay valid.
pub(crate) fn kernel_copies_on_fork() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let numbers = release.split(|it: char| !it.is_ascii_digit()).map_while(|number| number.parse::<u32>().ok());
    numbers.ge([5, 13])
}

/// Narrows a list of transports that would let in TCP without naming it, since its port lets anyone write to memory.
fn exclude_unnamed_tcp(transports: String, stays_on_host: bool) -> String {
    match (transports.as_str(), stays_on_host) {
        ("" | "all", true) => "sm".into(),
        ("" | "all", false) => "^tcp".into(),
        (list, _) if list.starts_with('^') && allows(list, &["tcp"]) => format!("{list},tcp"),
        _ => transports,
    }
}

fn allows_shared_memory(transports: &str) -> bool {
    ["posix", "sysv"].into_iter().any(|transport| allows(transports, &[transport, "sm", "shm", "mm"]))
}

/// Whether `word` is a port of an RDMA card, as `mlx5_0:1`, or a network interface.
fn is_device(word: &str) -> bool {
    word.contains(':') || word == "lo" || (!word.is_empty() && Path::new("/sys/class/net").join(word).exists())
}

/// Whether a list of transports or devices, which a leading `^` negates, lets in the one that has these `names`.
fn allows(transports: &str, names: &[&str]) -> bool {
    let is_in = |list: &str| list.split([',', ':']).any(|name| names.contains(&name.trim().trim_start_matches('\\')));
    match transports.strip_prefix('^') {
        Some(excluded) => !is_in(excluded),
        None => matches!(transports, "" | "all") || is_in(transports),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(argument: Option<&str>, one_host: bool, environment: &[(&str, &str)], cards: &[RdmaDevice]) -> Options {
        let variable = |name: &str| environment.iter().find(|(it, _)| *it == name).map(|(_, value)| value.to_string());
        let wishes = Wishes { argument, one_host, peer_timeout: Duration::ZERO, rdma_devices: cards, version: (1, 13) };
        Options::new(&wishes, variable)
    }

    fn format_options(options: &Options, names: &[&str]) -> String {
        let relevant = options.to_set.iter().filter(|(option, _)| names.contains(&option.as_str()));
        relevant.map(|(option, value)| format!("{option}={value}")).collect::<Vec<_>>().join(" ")
    }

    /// The transports and devices that are set.
    fn chosen(argument: Option<&str>, one_host: bool, environment: &[(&str, &str)]) -> String {
        format_options(&resolve(argument, one_host, environment, &[]), &["TLS", "NET_DEVICES"])
    }

    fn make_card(is_channel_adapter: bool) -> [RdmaDevice; 1] {
        [RdmaDevice { name: "mlx5_0".into(), is_hardware: true, is_channel_adapter }]
    }

    #[test]
    fn tcp_is_used_only_where_it_is_named() {
        assert_eq!(chosen(None, true, &[]), "TLS=sm");
        assert_eq!(chosen(None, false, &[]), "TLS=^tcp");
        assert_eq!(chosen(None, false, &[("UCX_TLS", "all"), ("UCX_NET_DEVICES", "eth0")]), "TLS=^tcp");
        assert_eq!(chosen(None, false, &[("UCX_TLS", "^cma")]), "TLS=^cma,tcp");
        assert_eq!(chosen(Some("mlx5_0:1"), true, &[]), "TLS=^tcp NET_DEVICES=mlx5_0:1");
        assert_eq!(chosen(None, false, &[("UCX_TLS", "rc,tcp")]), "");
    }

    #[test]
    fn tcp_on_one_host_stays_on_loopback() {
        assert_eq!(chosen(Some("SM, tcp"), true, &[]), "TLS=sm,tcp NET_DEVICES=lo");
        assert_eq!(chosen(None, true, &[("UCX_TLS", "tcp")]), "NET_DEVICES=lo");
        assert_eq!(chosen(None, true, &[("UCX_TLS", "^tcp")]), "");
        assert_eq!(chosen(Some("rc"), true, &[]), "TLS=rc");
        assert_eq!(chosen(Some("tcp"), false, &[]), "TLS=tcp");
    }

    #[test]
    fn the_argument_names_devices_too_but_variables_win() {
        assert_eq!(chosen(Some("rc,mlx5_0:1"), true, &[]), "TLS=rc NET_DEVICES=mlx5_0:1");
        assert_eq!(chosen(Some("tcp"), true, &[("UCX_TLS", "sm")]), "");
        assert_eq!(chosen(Some("tcp"), true, &[("UCX_NET_DEVICES", "eth0")]), "TLS=tcp");
    }

    #[test]
    fn only_a_list_of_local_transports_keeps_off_the_network() {
        let is_local = |list: &str| resolve(Some("sm"), false, &[("UCX_TLS", list)], &[]).are_only_shared_memory();
        assert!(["sm", "self, posix,cma"].into_iter().all(is_local));
        assert!(!["", "all", "^sm", "^tcp,sm", "sm,tcp"].into_iter().any(is_local));
    }

    #[test]
    fn gets_and_puts_need_a_card_that_is_allowed() {
        let uses = |argument, one_host, cards: &[RdmaDevice]| resolve(argument, one_host, &[], cards).uses_rma;
        let card = make_card(true);
        assert!(uses(None, false, &card) && uses(Some("rc,mlx5_0:1"), true, &card));
        assert!(!uses(None, false, &[]) && !uses(None, true, &card) && !uses(None, false, &make_card(false)));
        assert!(!uses(Some("sm,tcp"), false, &card) && !uses(Some("rc,mlx5_1:1"), false, &card));
    }

    #[test]
    fn registration_caches_are_off_on_rdma_unless_the_user_enables_them() {
        let format_caches = |argument, environment: &[(&str, &str)]| {
            format_options(&resolve(argument, false, environment, &make_card(true)), &["RCACHE_ENABLE", "REG_METHODS"])
        };
        assert_eq!(format_caches(Some("ud"), &[]), "RCACHE_ENABLE=n REG_METHODS=direct");
        assert_eq!(format_caches(None, &[("UCX_RCACHE_ENABLE", "y")]), "");
        assert_eq!(format_caches(Some("tcp"), &[]), "");
    }
}
