//! The counts of an uneven call as Lua has them: lists of rows, with an entry for each rank.

use std::fmt::Display;

use nccl_core::collective::{Counts, PeerRows, Rows};
use nccl_core::error::Result;
use nccl_core::refuse;
use nccl_core::tensor::MAX_ELEMENTS;

use crate::ffi::{Reply, Value};

pub fn read_rows(list: Value, what: impl Display + Copy, ranks: usize) -> Result<Rows> {
    let mut rows = Rows::from_elem(0, ranks);
    visit_ranks(list, what, ranks, |rank, entry| {
        rows[rank] = entry.unsigned(format_args!("{what}[{}]", rank + 1), 0, MAX_ELEMENTS)?;
        Ok(())
    })?;
    Ok(rows)
}

/// The counts of an all-to-all on lists. Without `incoming`, each rank expects what it is sent.
pub fn read_pairs(counts: Value, incoming: Option<Value>, ranks: usize) -> Result<Counts> {
    let mut held = vec![PeerRows::default(); ranks];
    visit_ranks(counts, "counts", ranks, |rank, list| {
        held[rank].sent = read_rows(list, format_args!("counts[{}]", rank + 1), ranks)?;
        Ok(())
    })?;
    if let Some(lists) = incoming {
        visit_ranks(lists, "incoming", ranks, |rank, list| {
            held[rank].incoming = read_rows(list, format_args!("incoming[{}]", rank + 1), ranks)?;
            Ok(())
        })?;
    } else {
        for rank in 0..ranks {
            held[rank].incoming = held.iter().map(|sender| sender.sent[rank]).collect();
        }
    }
    Ok(Counts::OfPairs(held))
}

/// Shows `visit` each rank, from 0, and its entry. The list must have one for each, and no more.
#[inline]
fn visit_ranks(
    list: Value,
    what: impl Display + Copy,
    ranks: usize,
    mut visit: impl FnMut(usize, Value) -> Result<()>,
) -> Result<()> {
    let length = list.visit_list(what, MAX_ELEMENTS, |position, entry| {
        if position <= ranks {
            visit(position - 1, entry)?;
        }
        Ok(())
    })?;
    if length != ranks {
        refuse!("{what} has {length} entries, but there are {ranks} ranks");
    }
    Ok(())
}

pub fn incoming_reply(counts: &Counts, takes_lists: bool) -> Reply {
    let list = |rows: &[usize]| Reply::list(rows.iter().copied());
    match counts {
        Counts::OfRanks(rows) => list(rows),
        Counts::OfPairs(held) if takes_lists => {
            Reply::list(held.iter().map(|own| list(&own.incoming)))
        }
        Counts::OfPairs(held) => list(&held[0].incoming),
    }
}
