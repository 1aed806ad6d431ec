//! Values that are not plain data.

use std::cell::Cell;

use polyrail_link::Result;

/// A thread keeps the buffer of its last packed message, up to this size. A new one would cost a fault for each page.
const LARGEST_KEPT: usize = 16 << 20;

thread_local! {
    static KEPT: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// An empty buffer for a packed message.
pub(crate) fn packing_buffer() -> Vec<u8> {
    KEPT.try_with(Cell::take).unwrap_or_default()
}

pub(crate) fn keep_packing_buffer(mut bytes: Vec<u8>) {
    if bytes.capacity() <= LARGEST_KEPT {
        bytes.clear();
        // It fails only while the thread ends.
        let _ = KEPT.try_with(|kept| kept.set(bytes));
    }
}

/// A value that travels as bytes of its own making: see [`send_packed`](crate::Destination::send_packed) and
/// [`recv_packed`](crate::Source::recv_packed).
///
/// Without blocking, `start` the result of [`packed`](Pack::packed), and unpack what `start_vec::<u8>` receives.
pub trait Pack: Sized {
    /// Appends the value to `bytes`.
    fn pack(&self, bytes: &mut Vec<u8>) -> Result<()>;

    /// Reads what `pack` wrote.
    fn unpack(bytes: &[u8]) -> Result<Self>;

    /// The value's bytes.
    fn packed(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.pack(&mut bytes).map(|()| bytes)
    }
}

/// Any serde value, as a [`Pack`].
#[cfg(feature = "serde")]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Serde<T>(pub T);

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Pack for Serde<T> {
    fn pack(&self, bytes: &mut Vec<u8>) -> Result<()> {
        let failed = |cause| crate::Error::invalid(cause).during(format!("packing a {}", std::any::type_name::<T>()));
        postcard::to_io(&self.0, bytes).map(drop).map_err(failed)
    }

    fn unpack(bytes: &[u8]) -> Result<Self> {
        let cause = match postcard::take_from_bytes(bytes) {
            Ok((value, [])) => return Ok(Self(value)),
            Ok((_, rest)) => format!("{} bytes are left over", rest.len()),
            Err(cause) => cause.to_string(),
        };
        Err(crate::ErrorKind::Mismatch(format!("the message is not a {}: {cause}", std::any::type_name::<T>())).into())
    }
}
