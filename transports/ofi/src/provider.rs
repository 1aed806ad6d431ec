//! Choosing a provider and a device.

use std::collections::HashSet;
use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::ptr::{null, null_mut};

use libfabric_sys::*;
use polyrail_link::{Error, Result, Span};
use rustix::net::SocketAddrAny;

use crate::library::{check, library, text};

/// The newest version of the interface that this crate was written for.
pub(crate) const API_VERSION: u32 = 1 << 16 | 17;

/// The registration modes that [`Registry`](crate::registry::Registry) obeys.
const MR_MODES: u64 = FI_MR_LOCAL | FI_MR_RAW | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;

/// A list of `fi_info`, freed on drop.
struct List(*mut fi_info, &'static Library);

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list came from this library, and is ours.
        unsafe { self.1.fi_freeinfo(self.0) }
    }
}

/// One entry of the library's list, in plain values.
#[derive(Clone, Debug)]
struct Candidate {
    /// The provider and the layers over it, as `verbs;ofi_rxm`.
    stack: String,
    device: String,
    address: Option<IpAddr>,
}

impl Candidate {
    fn core(&self) -> &str {
        self.stack.split(';').next().unwrap_or_default()
    }

    /// Whether each word of `argument` names its provider or its device.
    fn answers_to(&self, argument: &str) -> bool {
        let names = [self.core(), &self.stack, &self.device];
        argument.split(':').all(|word| names.iter().any(|name| name.eq_ignore_ascii_case(word.trim())))
    }

    /// The lowest is the best. Among equals the library's own order decides.
    fn rank(&self, one_host: bool, duplicate_addresses: &HashSet<IpAddr>) -> impl Ord + use<> {
        let is_makeshift = matches!(self.core(), "sockets" | "udp") || self.stack.ends_with("ofi_rxd");
        let is_duplicate = self.address.is_some_and(|address| duplicate_addresses.contains(&address));
        let is_loopback = self.address.is_some_and(|address| address.is_loopback());
        let is_shm = self.core() == "shm";
        let distance = match one_host {
            true => !is_loopback as u8 + !(is_loopback || is_shm) as u8,
            false => is_loopback as u8 + 2 * is_shm as u8,
        };
        (distance, is_duplicate, is_makeshift, matches!(self.core(), "tcp" | "net"))
    }
}

/// The provider and device that the rail runs on.
pub(crate) struct Provider {
    _list: List,
    info: *mut fi_info,
    chosen: Candidate,
}

impl Provider {
    /// The best entry that `argument`, and the library's own variables, allow. An address that other hosts have too is
    /// the last choice.
    pub(crate) fn choose(
        argument: Option<&str>,
        one_host: bool,
        duplicate_addresses: &HashSet<IpAddr>,
    ) -> Result<Self> {
        let list = reliable_endpoints()?;
        let present = |info: *mut fi_info| (!info.is_null()).then_some(info);
        // SAFETY: each entry of the list is valid while the list lives.
        let entries: Vec<_> = std::iter::successors(present(list.0), |&info| present(unsafe { (*info).next }))
            // SAFETY: as above.
            .map(|info| (info, unsafe { describe(info) }))
            .collect();
        let allowed = entries.iter().filter(|(_, entry)| argument.is_none_or(|argument| entry.answers_to(argument)));
        let Some((info, chosen)) = allowed.min_by_key(|(_, entry)| entry.rank(one_host, duplicate_addresses)).cloned()
        else {
            let mut names: Vec<_> = entries.iter().map(|(_, it)| format!("ofi:{}:{}", it.core(), it.device)).collect();
            names.sort();
            names.dedup();
            let (wanted, names) = (argument.unwrap_or_default(), names.join(", "));
            return Err(Error::transport(format!(
                "libfabric has no provider or device {wanted:?}; here, and with the FI_* variables as set, it has {names}"
            )));
        };
        // SAFETY: the entry is ours. Only writes wait for delivery, and they ask for it one by one.
        unsafe { (*(*info).tx_attr).op_flags = 0 };
        Ok(Self { _list: list, info, chosen })
    }

    pub(crate) fn info(&self) -> *mut fi_info {
        self.info
    }

    /// Has `open` make the domain and the endpoint, on verbs with one receive queue for all connections if the device can.
    ///
    /// With a queue for each, `ofi_rxm` crashes when it closes a connection on which a message has just come, since it
    /// posts the buffer there again. Apart from a variable, only a "tcp" in the provider's name makes it share one. So
    /// the name excludes that provider, which means nothing else.
    pub(crate) fn sharing_receives<T>(&self, open: impl Fn() -> Result<T>) -> Result<T> {
        if self.name() != "verbs;ofi_rxm" {
            return open();
        }
        // SAFETY: the entry is ours, and has its own name back before it is freed. The library only copies the other.
        let shared = unsafe {
            let name = &raw mut (*(*self.info).fabric_attr).prov_name;
            let own = name.replace(c"verbs;ofi_rxm;^tcp".as_ptr().cast_mut());
            let shared = open();
            name.write(own);
            shared
        };
        shared.or_else(|cause| {
            polyrail_link::log!(WARN, %cause, "without a shared receive queue, a peer that closes can crash ofi_rxm");
            open()
        })
    }

    /// The provider and its layers, on which all ranks must agree.
    pub(crate) fn name(&self) -> &str {
        &self.chosen.stack
    }

    pub(crate) fn device(&self) -> &str {
        &self.chosen.device
    }

    /// The device's address, if it has one in IP.
    pub(crate) fn ip(&self) -> Option<IpAddr> {
        self.chosen.address
    }

    pub(crate) fn is_shm(&self) -> bool {
        self.chosen.core() == "shm"
    }

    pub(crate) fn is_tcp(&self) -> bool {
        matches!(self.chosen.core(), "tcp" | "net")
    }

    pub(crate) fn is_verbs(&self) -> bool {
        self.chosen.core() == "verbs"
    }

    /// Whether a device moves the data, so that registration pins memory, and can fail.
    pub(crate) fn is_rdma(&self) -> bool {
        !matches!(self.chosen.core(), "tcp" | "net" | "shm" | "sockets" | "udp")
    }

    /// Whether it keeps a connection to each peer, and fails all that is under way when that breaks.
    pub(crate) fn has_connections(&self) -> bool {
        self.is_tcp() || self.chosen.stack.ends_with("ofi_rxm")
    }

    /// Whether the provider returned this `mr_mode` bit.
    pub(crate) fn demands(&self, mr_mode: u64) -> bool {
        // SAFETY: the entry lives as long as the list.
        unsafe { (*(*self.info).domain_attr).mr_mode as u64 & mr_mode != 0 }
    }

    pub(crate) fn key_size(&self) -> usize {
        // SAFETY: the entry lives as long as the list.
        unsafe { (*(*self.info).domain_attr).mr_key_size }
    }

    pub(crate) fn inject_size(&self) -> usize {
        // SAFETY: the entry lives as long as the list.
        unsafe { (*(*self.info).tx_attr).inject_size }
    }

    pub(crate) fn largest_transfer(&self) -> usize {
        // SAFETY: the entry lives as long as the list.
        unsafe { (*(*self.info).ep_attr).max_msg_size }
    }
}

/// Every way in which the library offers reliable messages and RMA.
fn reliable_endpoints() -> Result<List> {
    let library = library()?;
    // SAFETY: the library allocates the hints with all their parts. Only fields that every version has are touched.
    unsafe {
        let hints = List(library.fi_dupinfo(null()), library);
        let wanted = hints.0;
        if wanted.is_null() {
            return Err(Error::transport("libfabric has no memory for its hints"));
        }
        (*wanted).caps = FI_MSG | FI_RMA;
        (*wanted).mode = FI_CONTEXT | FI_CONTEXT2;
        (*(*wanted).ep_attr).type_ = FI_EP_RDM;
        (*(*wanted).tx_attr).op_flags = FI_DELIVERY_COMPLETE;
        (*(*wanted).domain_attr).threading = FI_THREAD_DOMAIN;
        (*(*wanted).domain_attr).resource_mgmt = FI_RM_ENABLED;
        (*(*wanted).domain_attr).mr_mode = MR_MODES as c_int;

        let mut found = null_mut();
        let code = library.fi_getinfo(API_VERSION.min(library.fi_version()), null(), null(), 0, wanted, &mut found);
        if code == -(FI_ENODATA as c_int) {
            return Err(Error::transport("libfabric has no provider with reliable messages and RMA; see FI_PROVIDER"));
        }
        check("fi_getinfo", code).map(|()| List(found, library))
    }
}

/// # Safety
///
/// `info` is an entry that `fi_getinfo` returned.
unsafe fn describe(info: *const fi_info) -> Candidate {
    // SAFETY: such an entry has all its parts, and a source address in the format that it states.
    unsafe {
        let source = Span::new((*info).src_addr.cast(), (*info).src_addrlen);
        let is_socket = matches!((*info).addr_format, FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6);
        let has_ip = is_socket && !source.as_ptr().is_null();
        let address = has_ip.then(|| socket_address(source.bytes())).flatten().map(|address| address.ip());
        Candidate { stack: text((*(*info).fabric_attr).prov_name), device: text((*(*info).domain_attr).name), address }
    }
}

/// The IP address and port in a C `sockaddr`.
pub(crate) fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let fits = (size_of::<libc::sockaddr_in>()..=size_of::<libc::sockaddr_storage>()).contains(&bytes.len());
    // SAFETY: it copies that many bytes, which hold an address.
    fits.then(|| unsafe { SocketAddrAny::read(bytes.as_ptr().cast(), bytes.len() as _) })?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn best(argument: Option<&str>, one_host: bool) -> Option<String> {
        let listed = [
            ("udp;ofi_rxd", "eth0", "10.0.0.1"),
            ("tcp;ofi_rxm", "docker0", "172.17.0.1"),
            ("tcp;ofi_rxm", "eth0", "10.0.0.1"),
            ("tcp;ofi_rxm", "lo", "127.0.0.1"),
            ("verbs;ofi_rxm", "mlx5_0", "10.1.0.1"),
            ("shm", "shm", ""),
        ];
        (listed.into_iter())
            .map(|(stack, device, ip)| Candidate {
                stack: stack.into(),
                device: device.into(),
                address: ip.parse().ok(),
            })
            .filter(|entry| argument.is_none_or(|argument| entry.answers_to(argument)))
            .min_by_key(|entry| entry.rank(one_host, &HashSet::from([[172, 17, 0, 1].into()])))
            .map(|entry| entry.device)
    }

    #[test]
    fn one_host_stays_on_loopback_unless_told_otherwise() {
        assert_eq!(best(None, true).unwrap(), "lo");
        assert_eq!(best(Some("TCP"), true).unwrap(), "lo");
        assert_eq!(best(Some("tcp: eth0"), true).unwrap(), "eth0");
        assert_eq!(best(Some("verbs"), true).unwrap(), "mlx5_0");
    }

    #[test]
    fn several_hosts_prefer_hardware_and_avoid_loopback_and_bridges() {
        assert_eq!(best(None, false).unwrap(), "mlx5_0");
        assert_eq!(best(Some("tcp"), false).unwrap(), "eth0");
        assert_eq!(best(Some("verbs:eth0"), false), None);
    }
}
