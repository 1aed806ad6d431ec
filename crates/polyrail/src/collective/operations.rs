//! The collectives on buffers, each in every form.

use bytemuck::Pod;
use polyrail_collectives::Operation::{self, *};
use polyrail_collectives::{Apply, Arguments, Root, Varying};
use polyrail_link::{Error, Result, Span};

use super::execute::{Order, Unknown};
use super::{Blocks, Collective, Form, InOut, Ragged};
use crate::buffer::{PostedBuffer, View};
use crate::reduction::Reduction;
use crate::{Comm, SendBuffer};

/// An [`Order`] in the making, on elements of type `T`.
struct Draft<T> {
    order: Order,
    contiguous: bool,
    element: std::marker::PhantomData<T>,
}

#[inline(always)]
fn draft<T: Pod>(operation: Operation) -> Draft<T> {
    let (root, element) = (Root::Rank(0), size_of::<T>());
    let arguments =
        Arguments { operation, root, element, input: None, output: 0, reduction: 0, commutative: true, has_tag: false };
    let (input, output) = (Span::EMPTY, Span::EMPTY);
    let order = Order { tag: 0, arguments, input, output, apply: None, varying: None, unknown: None };
    Draft { order, contiguous: true, element: std::marker::PhantomData }
}

impl<T: Pod> Draft<T> {
    #[inline(always)]
    fn locate(&mut self, view: &View<T>) -> (Span, usize) {
        self.contiguous &= view.contiguous().is_some();
        (view.contiguous().unwrap_or(Span::EMPTY), view.count())
    }

    #[inline(always)]
    fn root(mut self, root: impl Into<Root>) -> Self {
        self.order.arguments.root = root.into();
        self
    }

    #[inline(always)]
    fn input(mut self, buffer: &impl SendBuffer<Element = T>) -> Self {
        let (span, count) = self.locate(&buffer.view());
        (self.order.input, self.order.arguments.input) = (span, Some(count));
        self
    }

    #[inline(always)]
    fn output(mut self, buffer: &mut impl InOut<T>) -> Self {
        // Only what could be sent is sure to be initialised.
        let readable = buffer.view().contiguous();
        (self.order.output, self.order.arguments.output) = self.locate(&buffer.view_mut());
        self.contiguous &= readable == Some(self.order.output);
        self
    }

    #[inline(always)]
    fn reducing<R: Reduction<T>>(mut self, _: &R) -> Self {
        (self.order.arguments.reduction, self.order.arguments.commutative) = (R::IDENTITY, R::COMMUTATIVE);
        self.order.apply = Some(Apply::of::<T, R>());
        self
    }

    fn varying(&mut self) -> &mut Varying {
        self.order.varying.get_or_insert_default()
    }

    fn sent<K: Blocks>(mut self, blocks: &[K]) -> Self {
        self.varying().sent = Some(K::ranges(blocks));
        self
    }

    fn received<K: Blocks>(mut self, blocks: &[K]) -> Self {
        self.varying().received = Some(K::ranges(blocks));
        self
    }

    #[inline(always)]
    fn finish(mut self, tag: u32) -> Result<Order> {
        #[cold]
        fn scattered(operation: Operation) -> Error {
            Error::invalid("a collective needs initialised elements that lie side by side").during(operation)
        }
        self.order.arguments.has_tag = tag != 0;
        if self.contiguous { Ok(Order { tag, ..self.order }) } else { Err(scattered(self.order.arguments.operation)) }
    }
}

/// Each entry gives a method of [`Collective`], and the blocking one of [`Comm`].
macro_rules! operations {
    ($(
        $(#[doc = $doc:literal])+
        fn $name:ident<$($generic:ident: $bound:path),*>($($argument:ident: $type:ty),*)
            keeps $buffers:tt: $kept:ty $(, $reduction:ident: $reducer:ty)? = $draft:expr;
    )+) => {
        impl<'c, F> Collective<'c, F> {$(
            $(#[doc = $doc])+
            ///
            /// If it returns a request and that is dropped, the collective still completes.
            #[inline]
            pub fn $name<$($generic: $bound),*>(self, $($argument: $type),*) -> F::Output
            where
                F: Form<'c, $kept $(, $reducer)?>,
            {
                let mut buffers = PostedBuffer::new($buffers);
                let $buffers = buffers.get_mut();
                let order = $draft.finish(self.tag);
                // SAFETY: the draft was made from these.
                unsafe { self.form.run(self.comm, order, buffers, { $($reduction)? }) }
            }
        )+}

        impl Comm {$(
            $(#[doc = $doc])+
            #[inline]
            pub fn $name<$($generic: $bound),*>(&self, $($argument: $type),*) -> Result<()> {
                self.tagged(0).$name($($argument),*)
            }
        )+}
    };
}

operations! {
    /// Ends once every rank has called it. On an inter-communicator, that is every rank of the other group.
    fn barrier<>() keeps (): () = draft::<u8>(Barrier);

    /// Copies the root's `buffer` into everyone else's.
    fn broadcast<T: Pod, B: InOut<T>>(root: impl Into<Root>, buffer: B)
        keeps buffer: B = draft(Broadcast).root(root).output(buffer);

    /// Puts every rank's `input` into the root's `output`, in rank order. The others' `output` is not used.
    fn gather_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>>(root: impl Into<Root>, input: I, output: O)
        keeps (input, output): (I, O) = draft(Gather).root(root).input(input).output(output);

    /// Gathers into the root's `buffer`, which has its own block in place. The others' `buffer` is their block.
    fn gather_in_place<T: Pod, B: InOut<T>>(root: impl Into<Root>, buffer: B)
        keeps buffer: B = draft(Gather).root(root).output(buffer);

    /// Gathers inputs of unequal length into the `blocks` of the root's `output`. The others' are not used.
    fn gather_varying_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, K: Blocks>(
        root: impl Into<Root>, input: I, output: O, blocks: &[K]
    ) keeps (input, output): (I, O) = draft(GatherVarying).root(root).input(input).output(output).received(blocks);

    /// Gives each rank its block of the root's `input`. The others' `input` is not used.
    fn scatter_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>>(root: impl Into<Root>, input: I, output: O)
        keeps (input, output): (I, O) = draft(Scatter).root(root).input(input).output(output);

    /// Scatters the root's `buffer`, where its own block stays. The others' `buffer` takes their block.
    fn scatter_in_place<T: Pod, B: InOut<T>>(root: impl Into<Root>, buffer: B)
        keeps buffer: B = draft(Scatter).root(root).output(buffer);

    /// Scatters `blocks` of unequal length from the root's `input`. The others' are not used.
    fn scatter_varying_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, K: Blocks>(
        root: impl Into<Root>, input: I, blocks: &[K], output: O
    ) keeps (input, output): (I, O) = draft(ScatterVarying).root(root).input(input).sent(blocks).output(output);

    /// Puts every rank's `input` into every rank's `output`, in rank order.
    fn all_gather_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>>(input: I, output: O)
        keeps (input, output): (I, O) = draft(AllGather).input(input).output(output);

    /// Fills `buffer`, which has this rank's block in place, with the blocks of all the others.
    fn all_gather_in_place<T: Pod, B: InOut<T>>(buffer: B) keeps buffer: B = draft(AllGather).output(buffer);

    /// Puts inputs of unequal length into the `blocks` of every rank's `output`.
    fn all_gather_varying_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, K: Blocks>(input: I, output: O, blocks: &[K])
        keeps (input, output): (I, O) = draft(AllGatherVarying).input(input).output(output).received(blocks);

    /// Fills the `blocks` of `buffer`, which has this rank's in place, with those of all the others.
    fn all_gather_varying_in_place<T: Pod, B: InOut<T>, K: Blocks>(buffer: B, blocks: &[K])
        keeps buffer: B = draft(AllGatherVarying).output(buffer).received(blocks);

    /// Sends each rank its block of `input`, and puts the block from each into `output`.
    fn all_to_all_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>>(input: I, output: O)
        keeps (input, output): (I, O) = draft(AllToAll).input(input).output(output);

    /// Replaces the block for each rank with the block from it.
    fn all_to_all_in_place<T: Pod, B: InOut<T>>(buffer: B) keeps buffer: B = draft(AllToAll).output(buffer);

    /// Sends each rank its block among `sent`, and puts the block from each into its place among `received`.
    fn all_to_all_varying_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, K: Blocks>(
        input: I, sent: &[K], output: O, received: &[K]
    ) keeps (input, output): (I, O) = draft(AllToAllVarying).input(input).sent(sent).output(output).received(received);

    /// Reduces the inputs, element by element, into the root's `output`. The others' `output` is not used.
    fn reduce_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, R: Reduction<T>>(
        root: impl Into<Root>, input: I, output: O, reduction: R
    ) keeps (input, output): (I, O), reduction: R = draft(Reduce).root(root).input(input).output(output).reducing(&reduction);

    /// Reduces the buffers into the root's. The others' stay as they are.
    fn reduce_in_place<T: Pod, B: InOut<T>, R: Reduction<T>>(root: impl Into<Root>, buffer: B, reduction: R)
        keeps buffer: B, reduction: R = draft(Reduce).root(root).output(buffer).reducing(&reduction);

    /// Reduces the inputs, element by element, into every rank's `output`. All get the same bits.
    fn all_reduce_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, R: Reduction<T>>(input: I, output: O, reduction: R)
        keeps (input, output): (I, O), reduction: R = draft(AllReduce).input(input).output(output).reducing(&reduction);

    /// Replaces every rank's `buffer` with the reduction of all. All get the same bits.
    fn all_reduce_in_place<T: Pod, B: InOut<T>, R: Reduction<T>>(buffer: B, reduction: R)
        keeps buffer: B, reduction: R = draft(AllReduce).output(buffer).reducing(&reduction);

    /// Reduces the inputs, and gives each rank its block of the result.
    fn reduce_scatter_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, R: Reduction<T>>(input: I, output: O, reduction: R)
        keeps (input, output): (I, O), reduction: R = draft(ReduceScatter).input(input).output(output).reducing(&reduction);

    /// Replaces this rank's block of `buffer` with the reduction of that block on all ranks. The rest stays.
    fn reduce_scatter_in_place<T: Pod, B: InOut<T>, R: Reduction<T>>(buffer: B, reduction: R)
        keeps buffer: B, reduction: R = draft(ReduceScatter).output(buffer).reducing(&reduction);

    /// Reduces the inputs, and gives each rank of this group as many elements of the result as `counts` says.
    fn reduce_scatter_varying_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, R: Reduction<T>>(
        input: I, counts: &[usize], output: O, reduction: R
    ) keeps (input, output): (I, O), reduction: R
        = draft(ReduceScatter).input(input).sent(counts).output(output).reducing(&reduction);

    /// Reduces the inputs of the ranks up to this one, itself included.
    fn scan_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, R: Reduction<T>>(input: I, output: O, reduction: R)
        keeps (input, output): (I, O), reduction: R = draft(Scan).input(input).output(output).reducing(&reduction);

    /// Replaces `buffer` with the reduction of those of the ranks up to this one, itself included.
    fn scan_in_place<T: Pod, B: InOut<T>, R: Reduction<T>>(buffer: B, reduction: R)
        keeps buffer: B, reduction: R = draft(Scan).output(buffer).reducing(&reduction);

    /// Reduces the inputs of the ranks before this one. On rank 0, `output` stays as it is.
    fn exclusive_scan_into<T: Pod, I: SendBuffer<Element = T>, O: InOut<T>, R: Reduction<T>>(input: I, output: O, reduction: R)
        keeps (input, output): (I, O), reduction: R = draft(ExclusiveScan).input(input).output(output).reducing(&reduction);

    /// Replaces `buffer` with the reduction of those of the ranks before this one. On rank 0 it stays as it is.
    fn exclusive_scan_in_place<T: Pod, B: InOut<T>, R: Reduction<T>>(buffer: B, reduction: R)
        keeps buffer: B, reduction: R = draft(ExclusiveScan).output(buffer).reducing(&reduction);
}

/// The same for the operations that find out how much they will receive.
macro_rules! discovering {
    ($(
        $(#[doc = $doc:literal])+
        fn $name:ident<$($generic:ident: $bound:path),*>($($argument:ident: $type:ty),*) keeps $input:ident = $draft:expr;
    )+) => {
        impl<'c, F> Collective<'c, F> {$(
            $(#[doc = $doc])+
            ///
            /// If it returns a request and that is dropped, the collective still completes.
            pub fn $name<T: Pod, I: SendBuffer<Element = T>, $($generic: $bound),*>(self, $($argument: $type),*) -> F::Found<Ragged<T>>
            where
                F: Form<'c, (I, Box<Ragged<T>>)>,
            {
                let mut buffers = PostedBuffer::new(($input, Box::<Ragged<T>>::default()));
                let ($input, found) = buffers.get_mut();
                let draft: Draft<T> = $draft.input($input);
                let order = draft.finish(self.tag).map(|order| Order { unknown: Some(Unknown::new(found)), ..order });
                // SAFETY: the order was made from these.
                unsafe { self.form.discover(self.comm, order, buffers, (), |(_, found)| *found) }
            }
        )+}

        impl Comm {$(
            $(#[doc = $doc])+
            pub fn $name<T: Pod, I: SendBuffer<Element = T>, $($generic: $bound),*>(&self, $($argument: $type),*) -> Result<Ragged<T>> {
                self.tagged(0).$name($($argument),*)
            }
        )+}
    };
}

discovering! {
    /// Gives the root every rank's `input`, whatever their lengths. The others get no blocks.
    fn gather_varying<>(root: impl Into<Root>, input: I) keeps input = draft(GatherVarying).root(root);

    /// Gives each rank one of the `blocks` of the root's `input`. The others' are not used.
    fn scatter_varying<K: Blocks>(root: impl Into<Root>, input: I, blocks: &[K])
        keeps input = draft(ScatterVarying).root(root).sent(blocks);

    /// Gives every rank every rank's `input`, whatever their lengths.
    fn all_gather_varying<>(input: I) keeps input = draft(AllGatherVarying);

    /// Sends each rank one of the `blocks` of `input`, and gives the block from each.
    fn all_to_all_varying<K: Blocks>(input: I, blocks: &[K]) keeps input = draft(AllToAllVarying).sent(blocks);
}
