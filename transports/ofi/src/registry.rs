//! Memory registration, under whatever `mr_mode` the provider returned.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::Arc;

use libfabric_sys::*;
use polyrail_fabric::check_memlock_limit;
use polyrail_link::{Error, Pool, Result, Span, Ticket};

use crate::endpoint::{Endpoint, Local};
use crate::library::Object;

/// The most registrations of pool memory that are kept.
const CACHE_ENTRIES: usize = 1024;
/// The longest raw key that fits in a ticket.
const LONGEST_KEY: usize = 480;
/// A ticket is the address of its first byte, the base address of its key, and the key.
const TICKET_HEAD: usize = 16;

/// The part of the memlock limit that is left for the buffers which `ofi_rxm` registers on demand, 17 MiB at a time.
pub(crate) const LIBRARY_RESERVE: usize = 36 << 20;

/// All that this rank's own operations do with memory.
pub(crate) const LOCAL_ACCESS: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE;

/// Registered memory.
pub(crate) struct Region {
    object: Object<fid_mr>,
    span: Span,
}

impl Region {
    /// `span`, which lies in `region` if the provider needs one, as an operation takes it.
    #[inline]
    pub(crate) fn local(region: Option<&Self>, span: Span) -> Local {
        // SAFETY: the registration is open.
        Local { span, descriptor: region.map_or(null_mut(), |region| unsafe { (*region.object.raw()).mem_desc }) }
    }

    /// What a peer needs to reach the whole region.
    pub(crate) fn ticket(&self, endpoint: &Endpoint) -> Result<Ticket> {
        let start = if endpoint.provider.demands(FI_MR_VIRT_ADDR) { self.span.as_ptr().addr() as u64 } else { 0 };
        let (mut base, mut key, mut len) = (0, [0; LONGEST_KEY], LONGEST_KEY);
        if endpoint.provider.demands(FI_MR_RAW) {
            let mut raw =
                fi_mr_raw_attr { flags: 0, base_addr: &mut base, raw_key: key.as_mut_ptr(), key_size: &mut len };
            // SAFETY: this is the command's argument, and `key` has the stated length.
            unsafe { self.object.control("fi_mr_raw_attr", FI_GET_RAW_MR, (&raw mut raw).cast())? };
        } else {
            len = size_of::<u64>();
            // SAFETY: the registration is open.
            key[..len].copy_from_slice(&unsafe { (*self.object.raw()).key }.to_ne_bytes());
        }
        Ok(start.to_ne_bytes().into_iter().chain(base.to_ne_bytes()).chain(key[..len].iter().copied()).collect())
    }
}

/// A peer's ticket, ready for use.
pub(crate) struct Remote {
    start: u64,
    key: u64,
    /// The domain in which a raw key is mapped, until the drop.
    mapped_in: Option<*mut fid>,
}

impl Remote {
    /// The result is dropped before `endpoint`.
    pub(crate) fn new(endpoint: &Endpoint, ticket: &[u8]) -> Result<Self> {
        let malformed = || Error::transport("a peer's libfabric key is malformed");
        let (head, raw_key) = ticket.split_at_checked(TICKET_HEAD).ok_or_else(malformed)?;
        let [start, base_addr]: [u64; 2] = bytemuck::pod_read_unaligned(head);
        if !endpoint.provider.demands(FI_MR_RAW) {
            let key = u64::from_ne_bytes(raw_key.try_into().map_err(|_| malformed())?);
            return Ok(Self { start, key, mapped_in: None });
        }
        let (mut key, key_size, raw_key) = (0, raw_key.len(), raw_key.as_ptr().cast_mut());
        let mut map = fi_mr_map_raw { flags: 0, base_addr, raw_key, key_size, key: &mut key };
        // SAFETY: this is the command's argument, and the library only reads the raw key.
        unsafe { endpoint.domain.control("fi_mr_map_raw", FI_MAP_RAW_MR, (&raw mut map).cast())? };
        Ok(Self { start, key, mapped_in: Some(endpoint.domain.fid()) })
    }

    pub(crate) fn range(&self, offset: usize, len: usize) -> fi_rma_iov {
        fi_rma_iov { addr: self.start + offset as u64, len, key: self.key }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        if let Some(domain) = self.mapped_in {
            // SAFETY: the domain is still open, and the command takes a key.
            unsafe { call!(domain => ops.control(FI_UNMAP_KEY as _, (&raw mut self.key).cast::<c_void>())) };
        }
    }
}

/// Registers memory. Only registrations of the pool are kept, since only its addresses never change meaning.
pub(crate) struct Registry {
    /// Turns a count into a key that nobody can guess.
    keys: RandomState,
    count: u64,
    pool: Arc<Pool>,
    /// By offset in the pool, for local access only.
    cache: BTreeMap<usize, Rc<Region>>,
    /// The pool's [`Pool::releases`] when the cache was last empty.
    releases: u64,
    /// Whether the library would keep a registration after it is closed. The program's memory is then never registered.
    is_library_caching: bool,
}

impl Registry {
    pub(crate) fn new(pool: &Arc<Pool>, is_library_caching: bool) -> Self {
        let (keys, pool, cache) = (RandomState::new(), Arc::clone(pool), BTreeMap::new());
        Self { keys, count: 0, pool, cache, releases: 0, is_library_caching }
    }

    /// Drops the registrations that are kept if the pool has given pages back to the system, which they would pin.
    pub(crate) fn drop_stale_registrations(&mut self) {
        let releases = self.pool.releases();
        if std::mem::replace(&mut self.releases, releases) != releases {
            self.cache.clear();
        }
    }

    /// Drops the registrations that are kept.
    pub(crate) fn clear(&mut self) {
        self.cache.clear();
    }

    /// Registers memory of the program's. After an error the caller copies the bytes instead.
    ///
    /// # Safety
    ///
    /// `span` stays valid for `access` until the result is dropped, which happens before `endpoint` is.
    pub(crate) unsafe fn register(&mut self, endpoint: &Endpoint, span: Span, access: u64) -> Result<Region> {
        if self.is_library_caching {
            return Err(Error::transport("libfabric's registration cache is on"));
        }
        if endpoint.provider.is_rdma() {
            check_memlock_limit(span.len() + LIBRARY_RESERVE).inspect_err(|_| self.cache.clear())?;
        }
        // SAFETY: the caller guarantees that `span` outlives the registration.
        unsafe { self.register_buffer(endpoint, span, access) }
    }

    /// Registers a buffer of the rail's own, which may use the library's reserve.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub(crate) unsafe fn register_buffer(&mut self, endpoint: &Endpoint, span: Span, access: u64) -> Result<Region> {
        self.count += 1;
        // Short keys drawn at random would collide. The top bit stays clear, as all ones means no key.
        let key = match endpoint.provider.key_size() {
            size @ 1..8 => self.count % (1 << (8 * size)),
            _ => self.keys.hash_one(self.count) >> 1,
        };
        let (domain, start, len) = (endpoint.domain.raw(), span.as_ptr().cast(), span.len());
        // SAFETY: the caller's promise.
        let object = unsafe {
            Object::open("fi_mr_reg", |new| call!(domain => mr.reg(start, len, access, 0, key, 0, new, null_mut())))
        }?;
        if endpoint.provider.demands(FI_MR_ENDPOINT) {
            object.bind(&endpoint.object, 0)?;
            // SAFETY: the command takes no argument.
            unsafe { object.control("fi_mr_enable", FI_ENABLE, null_mut())? };
        }
        Ok(Region { object, span })
    }

    /// A registration that covers `span` for `access` by our own operations, if the provider needs one.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub(crate) unsafe fn cover(&mut self, endpoint: &Endpoint, span: Span, access: u64) -> Result<Option<Rc<Region>>> {
        if !endpoint.provider.demands(FI_MR_LOCAL) {
            return Ok(None);
        }
        let Some(offset) = self.pool.offset_of(span) else {
            // SAFETY: the caller's promise.
            return Ok(Some(Rc::new(unsafe { self.register(endpoint, span, access) }?)));
        };
        self.drop_stale_registrations();
        if self.cache.len() >= CACHE_ENTRIES {
            self.cache.clear();
        }
        let nearest = self.cache.range(..=offset).next_back().map(|(_, region)| region);
        if let Some(region) = nearest.filter(|region| region.span.offset_of(span).is_some()) {
            return Ok(Some(Rc::clone(region)));
        }
        // SAFETY: we hold the pool, which keeps all its memory mapped and writable.
        let region = Rc::new(unsafe { self.register(endpoint, span, LOCAL_ACCESS) }?);
        self.cache.insert(offset, Rc::clone(&region));
        Ok(Some(region))
    }
}
