//! Registering handles.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::DerefMut;
use std::sync::Arc;

use bytemuck::Pod;
use polyrail_data::{HandleId, Signature};
use polyrail_engine::Channel;
use polyrail_link::{Error, Result};

use super::form::{Form, Kind, Packer, Reduction};
use super::handle::Registered;
use super::value::Value;
use super::{Data, Flow, Handle, Tile};
use crate::{Failure, Pack};

/// The type and size of some handles. Made by [`Flow::value`], [`Flow::vector`], [`Flow::tile`] or [`Flow::packed`].
///
/// Registering is local, and never waits. Every rank that will use a handle registers it with the same shape, tag and
/// owner. No two live handles of a communicator have the same tag.
pub struct Shape<T: Data + ?Sized> {
    flow: Flow,
    form: Arc<Form>,
    data: PhantomData<fn(&T) -> &T>,
}

impl Flow {
    /// The shape of one plain value.
    pub fn value<T: Pod + Send + Sync>(&self) -> Shape<T> {
        Shape::new(self, Kind::Flat { size: size_of::<T>(), align: align_of::<T>() }, type_name::<T>().into())
    }

    /// The shape of `len` elements side by side.
    pub fn vector<T: Pod + Send + Sync>(&self, len: usize) -> Shape<[T]> {
        let kind = Kind::Flat { size: size_of::<T>().saturating_mul(len), align: align_of::<T>() };
        Shape::new(self, kind, format!("vector of {len} {}", type_name::<T>()))
    }

    /// The shape of a rectangle of elements. Each rank's tile may have a stride of its own.
    pub fn tile<T: Pod + Send + Sync>(&self, rows: usize, columns: usize) -> Shape<Tile<T>> {
        let kind = Kind::Tile { rows, len: size_of::<T>().saturating_mul(columns), align: align_of::<T>() };
        Shape::new(self, kind, format!("tile of {rows} by {columns} {}", type_name::<T>()))
    }

    /// The shape of a value that packs itself, to any size. It does so under the engine's lock, and so must not call
    /// polyrail.
    pub fn packed<T: Pack + Default + Send + Sync + 'static>(&self) -> Shape<T> {
        Shape::new(self, Kind::Packed(Packer::of::<T>()), format!("packed {}", type_name::<T>()))
    }

    fn form(&self, kind: Kind, name: String) -> Arc<Form> {
        let (comm, signature, allocator) = (&self.comm().0, Signature::of(&name), self.options().allocator.clone());
        let (context, peers) = (comm.context.with(Channel::Data), comm.peers.clone());
        Arc::new(Form { kind, signature, name, reduction: None, allocator, context, peers })
    }

    /// Leaves `value` where it is if that fails.
    fn register(
        &self,
        form: &Arc<Form>,
        tag: u64,
        owner: usize,
        value: &mut Option<Value>,
        adopted: bool,
    ) -> Result<HandleId> {
        // SAFETY: each caller's value has the form's type, and is its own.
        value.as_ref().map(|value| unsafe { form.rows(value.span) }).transpose()?;
        self.with(|store, core| {
            if form.peers.member(self.comm().rank()) != Some(core.rank()) {
                return Err(Error::invalid("an inter-communicator has no handles"));
            }
            store.register(self.space(), form, tag, owner, value, adopted)
        })
    }
}

#[cold]
fn registering(error: Error, tag: u64) -> Error {
    error.during(format!("registering a handle with tag {tag}"))
}

impl<T: Data + ?Sized> Shape<T> {
    fn new(flow: &Flow, kind: Kind, name: String) -> Self {
        Self { flow: flow.clone(), form: flow.form(kind, name), data: PhantomData }
    }

    /// Lets tasks [`Reduce`](super::Reduce) into these handles.
    ///
    /// `identity` turns zeros, or the default, into the value that changes nothing. `combine` adds its second argument
    /// to its first, and is associative and commutative. Both run under the engine's lock, and must not call polyrail.
    #[must_use]
    pub fn reduction(
        mut self,
        identity: impl Fn(&mut T) + Send + Sync + 'static,
        combine: impl Fn(&mut T, &T) + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.form).reduction = Some(Reduction {
            // SAFETY: the form passes one of its values, which its caller has alone.
            identity: Arc::new(move |value| identity(unsafe { &mut *T::at(value) })),
            // SAFETY: the same, for two different ones.
            combine: Arc::new(move |into, other| unsafe { combine(&mut *T::at(into), &*T::at(other)) }),
        });
        self
    }

    /// A handle that starts as zeros, or the default. Only its owner allocates now.
    pub fn register(&self, tag: u64, owner: usize) -> Result<Handle<T>> {
        self.register_with(tag, owner, |_| {})
    }

    /// The same, but the owner calls `fill` on its value first.
    pub fn register_with(&self, tag: u64, owner: usize, fill: impl FnOnce(&mut T)) -> Result<Handle<T>> {
        let value = (owner == self.flow.comm().rank()).then(|| self.form.blank(true, drop)).transpose();
        let mut value = value.map_err(|error| registering(error, tag))?;
        if let Some(value) = &value {
            // SAFETY: it is a `T`, and ours.
            fill(unsafe { &mut *T::at(value.span) });
        }
        self.enrol(tag, owner, &mut value, false)
    }

    /// A handle whose value on this rank is the caller's `storage`: a `Vec`, a `Box`, a
    /// [`PoolBuffer`](crate::PoolBuffer) or the like. [`Handle::unregister`] gives it back.
    ///
    /// On a rank that is not the owner, copies land in it, and a flush does not free it.
    pub fn adopt<B>(&self, tag: u64, owner: usize, storage: B) -> Result<Handle<T>, Failure<B>>
    where
        B: DerefMut<Target = T> + Send + 'static,
    {
        let mut value = Some(Value::new(storage));
        let handle = self.enrol(tag, owner, &mut value, true);
        handle.map_err(|error| Failure { error, buffer: value.and_then(|value| value.downcast().ok()) })
    }

    fn enrol(&self, tag: u64, owner: usize, value: &mut Option<Value>, adopted: bool) -> Result<Handle<T>> {
        let id = self.flow.register(&self.form, tag, owner, value, adopted).map_err(|error| registering(error, tag))?;
        Ok(Handle { raw: Registered::new(&self.flow, id, tag), data: PhantomData })
    }
}

impl<T: Data + ?Sized> fmt::Debug for Shape<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shape").field(&self.form.name).finish()
    }
}
