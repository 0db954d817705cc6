//! The checks of an uneven call, whose tensors differ in their rows and in nothing else.

use smallvec::SmallVec;

use super::{Changes, Checked, Checker, Model};
use crate::collective::counts::{self, describe_disagreement};
use crate::collective::{Counts, Operands, Ranks, Request, Routing, Signature, Site};
use crate::error::Result;
use crate::refuse;
use crate::tensor::{Shape, Tensor};

/// The checks that need no `incoming`, for a process that is about to ask its peers for that.
/// `sent` is its counts, in an all-to-all.
pub fn check_before_exchange(
    request: &Request,
    ranks: &Ranks,
    sent: Option<&[usize]>,
) -> Result<()> {
    let checker = Checker { request, ranks };
    let model = checker.find_uneven_model()?;
    if let Some(sent) = sent {
        checker.check_rows_add_up(0, model.tensor, sent)?;
    }
    if let Some([Some(output)]) = request.outputs {
        checker.check_output_place_and_type(0, output, model)?;
    }
    Ok(())
}

impl<'a> Checker<'a> {
    #[inline(never)]
    pub(super) fn check_uneven(&self, counts: &Counts, site: Site) -> Result<Checked> {
        let Request { kind, op, root, .. } = *self.request;
        self.check_lengths()?;
        let model = self.find_uneven_model()?;
        self.check_op(model)?;
        let shape = model.tensor.shape();
        let count = match counts {
            Counts::OfRanks(rows) => {
                self.check_rows_of_ranks(rows)?;
                let whole = shape.with_rows(counts::total(rows));
                whole.map_err(|error| error.about("in all,"))?.count()
            }
            Counts::OfPairs(held) => {
                self.check_rows_of_pairs(held)?;
                shape.row_elements()
            }
        };
        let signature = Signature {
            kind,
            dtype: model.tensor.dtype(),
            op,
            root,
            count,
        };

        let mut changes = Changes::default();
        let mut operands = SmallVec::<[Operands; 1]>::with_capacity(self.ranks.devices.len());
        for index in 0..self.ranks.devices.len() {
            let output_count = self.uneven_output_shape(counts, index, model)?.count();
            operands.push(self.operands(index, model, output_count, &mut changes)?);
        }
        let routing = Routing::uneven(&signature, self.ranks, counts, shape.row_elements());
        self.finish(
            signature,
            site,
            operands,
            routing,
            counts.digest(shape.row_dims()),
            changes,
        )
    }

    /// Checks the inputs against the ranks and each other, and gives the first. Away from a
    /// scatter's root there need be none, and the output takes its place.
    fn find_uneven_model(&self) -> Result<Model<'a>> {
        let mut first = None;
        for index in (0..self.ranks.devices.len()).filter(|&index| self.takes_input(index)) {
            let input = self.input(index)?;
            let model = *first.get_or_insert(Model {
                index,
                tensor: input,
            });
            self.check_input_place_and_type(index, input, model)?;
            if input.shape().row_dims() != model.tensor.shape().row_dims() {
                refuse!(
                    "{} has the shape {} but {} has {}: only the first dimension may differ",
                    self.input_name(index),
                    input.shape(),
                    self.input_name(model.index),
                    model.tensor.shape()
                );
            }
        }
        let outputs = self.request.outputs.unwrap_or_default();
        let mut others = self.request.inputs.iter().chain(outputs).flatten();
        match first.or(others.next().map(|tensor| Model { index: 0, tensor })) {
            Some(model) => Ok(model),
            None => refuse!("away from the root it needs an input like the root's, or an output"),
        }
    }

    fn check_rows_of_ranks(&self, rows: &[usize]) -> Result<()> {
        assert!(rows.len() == self.ranks.size && !self.request.kind.counts_pairs());
        for index in (0..self.ranks.devices.len()).filter(|&index| self.takes_input(index)) {
            let (input, rank) = (self.input(index)?, self.ranks.first + index);
            if self.request.kind.splits() {
                self.check_rows_add_up(index, input, rows)?;
            } else if input.shape().rows() != rows[rank] {
                refuse!(
                    "incoming[{}] is {}, but {} has {} rows",
                    rank + 1,
                    rows[rank],
                    self.input_name(index),
                    input.shape().rows()
                );
            }
        }
        Ok(())
    }

    fn check_rows_of_pairs(&self, held: &[counts::PeerRows]) -> Result<()> {
        assert!(held.len() == self.ranks.devices.len() && self.request.kind.counts_pairs());
        for (index, own) in held.iter().enumerate() {
            assert!(own.sent.len() == self.ranks.size && own.incoming.len() == self.ranks.size);
            self.check_rows_add_up(index, self.input(index)?, &own.sent)?;
        }
        let by_rank = || (self.ranks.first..).zip(held);
        for (sender, from) in by_rank() {
            for (receiver, to) in by_rank() {
                let (sent, expected) = (from.sent[receiver], to.incoming[sender]);
                if sent != expected {
                    refuse!(
                        "{}",
                        describe_disagreement(sender, sent, receiver, expected)
                    );
                }
            }
        }
        Ok(())
    }

    fn check_rows_add_up(&self, index: usize, input: &Tensor, rows: &[usize]) -> Result<()> {
        let total = counts::total(rows);
        if total != input.shape().rows() {
            refuse!(
                "the counts add up to {total}, but {} has {} rows",
                self.input_name(index),
                input.shape().rows()
            );
        }
        Ok(())
    }

    pub(super) fn uneven_output_shape(
        &self,
        counts: &Counts,
        index: usize,
        model: Model,
    ) -> Result<Shape> {
        let rows = match counts {
            Counts::OfRanks(rows) if self.request.kind.joins() => counts::total(rows),
            Counts::OfRanks(rows) => rows[self.ranks.first + index],
            Counts::OfPairs(held) => counts::total(&held[index].incoming),
        };
        model.tensor.shape().with_rows(rows)
    }
}
