//! This rank's memory for one handle.

use std::sync::Arc;

use polyrail_data::INLINE_LIMIT;
use polyrail_link::{Error, ErrorKind, Result, Span};

use super::wire::Origin;
use crate::data::form::{Form, Kind};
use crate::data::user_code::{drop_after_unlocking, free_value};
use crate::data::value::Value;
use crate::engine::Core;

pub(in crate::data) struct Slot {
    pub(super) form: Arc<Form>,
    pub(super) tag: u64,
    pub(super) value: Option<Value>,
    /// Whether the value is the program's storage, which is never freed.
    adopted: bool,
    /// The failure that poisoned the value.
    pub(super) poison: Option<Box<str>>,
    /// Whether the value has been written outside a task since the last transfer between the owner and this rank.
    pub(super) is_modified: bool,
    /// What has gathered here for the open reduction, or the failure that poisoned that.
    pub(super) contribution: Option<Result<Value, Box<str>>>,
    /// Whether a caller waits for it to drain.
    pub(super) awaited: bool,
}

/// The first failure of the chain that led to `error` on `rank`.
#[cold]
pub(super) fn root_cause(error: &Error, rank: usize) -> Box<str> {
    match error.kind() {
        ErrorKind::Poisoned(cause) => cause.as_str().into(),
        _ => format!("on rank {rank}, {error}").into(),
    }
}

#[cold]
fn poisoned(cause: &str, tag: u64) -> Error {
    Error::from(ErrorKind::Poisoned(cause.into())).during(format!("using the handle with tag {tag}"))
}

impl Slot {
    pub(super) fn new(form: Arc<Form>, tag: u64, value: Option<Value>, adopted: bool) -> Self {
        Self { form, tag, value, adopted, poison: None, is_modified: false, contribution: None, awaited: false }
    }

    pub(in crate::data) fn into_parts(self) -> (Option<Value>, Result<()>) {
        (self.value, self.poison.map_or(Ok(()), |cause| Err(poisoned(&cause, self.tag))))
    }

    /// The context, the world rank and the tag of the headers that are exchanged with `rank`.
    #[inline(always)]
    pub(super) fn get_origin(&self, rank: usize, is_stamped: bool) -> Origin {
        (self.form.get_header_context(is_stamped), self.form.peer(rank), self.tag)
    }

    /// The value, if there is a good one.
    #[inline]
    pub(super) fn current(&self) -> Result<Span> {
        match (&self.value, &self.poison) {
            (Some(value), None) => Ok(value.span),
            _ => Err(self.absence()),
        }
    }

    /// The memory of the value, good or not, if its bytes as they lie fit a header.
    #[inline(always)]
    pub(super) fn inline_value(&self) -> Option<Span> {
        let fits = matches!(self.form.kind, Kind::Flat { size: ..=INLINE_LIMIT, .. });
        self.value.as_ref().filter(|_| fits).map(|value| value.span)
    }

    #[cold]
    fn absence(&self) -> Error {
        match &self.poison {
            Some(cause) => poisoned(cause, self.tag),
            None => Error::invalid(format!(
                "this rank has no value for the handle with tag {}; fetch or receive one first",
                self.tag
            )),
        }
    }

    /// Notes how a step that should have replaced the value has ended on `rank`.
    #[inline]
    pub(super) fn replaced<T>(&mut self, result: &Result<T>, rank: usize) {
        self.poison = result.as_ref().err().map(|error| root_cause(error, rank));
    }

    /// Drops the parts one by one, so that a panic in one destructor does not run another while it unwinds.
    pub(super) fn free(self, core: &mut Core) {
        free_value(core, self.value);
        free_value(core, self.contribution.and_then(Result::ok));
        drop_after_unlocking(core, self.form);
    }

    pub(super) fn free_contribution(&mut self, core: &mut Core) {
        free_value(core, self.contribution.take().and_then(Result::ok));
    }

    pub(super) fn discard(&mut self, core: &mut Core) {
        if !self.adopted {
            self.poison = None;
            free_value(core, self.value.take());
        }
    }

    /// The contribution, which starts as the identity.
    pub(super) fn contribution(&mut self, core: &mut Core) -> Result<Span> {
        let contribution = match &mut self.contribution {
            Some(contribution) => contribution,
            none => none.insert(Ok(self.form.identity(core)?)),
        };
        contribution.as_ref().map(|value| value.span).map_err(|cause| poisoned(cause, self.tag))
    }

    pub(super) fn poison_contribution(&mut self, core: &mut Core, error: &Error) {
        if !matches!(self.contribution, Some(Err(_))) {
            self.free_contribution(core);
            self.contribution = Some(Err(root_cause(error, core.rank())));
        }
    }

    /// Adds another rank's contribution to this one's.
    pub(super) fn absorb(&mut self, core: &mut Core, remote: Value) -> Result<()> {
        match &self.contribution {
            None => self.contribution = Some(Ok(remote)),
            // SAFETY: both are values of this form, and the step has exclusive access to the handle.
            Some(Ok(local)) => unsafe { self.form.combine(core, local.span, remote) }?,
            Some(Err(_)) => free_value(core, Some(remote)),
        }
        Ok(())
    }

    /// Combines the contribution into the value.
    pub(super) fn fold(&mut self, core: &mut Core) -> Result<()> {
        let result = match (self.current(), self.contribution.take()) {
            // SAFETY: both are values of this form, and the step has exclusive access to the handle.
            (Ok(span), Some(Ok(contribution))) => unsafe { self.form.combine(core, span, contribution) },
            (Ok(_), Some(Err(cause))) => Err(poisoned(&cause, self.tag)),
            (current, contribution) => {
                free_value(core, contribution.and_then(Result::ok));
                current.map(drop)
            }
        };
        self.replaced(&result, core.rank());
        result
    }

    /// Gives up, for good, the memory that a rail may still touch.
    #[cold]
    pub(super) fn set_aside(&mut self) {
        std::mem::forget((self.value.take(), self.contribution.take()));
    }
}
