//! The uneven collectives, whose ranks have different numbers of rows.

use std::rc::Rc;

use nccl_core::collective::{
    self, Checked, Counts, Devices, Kind, PeerRows, Request, TensorList, check_inputs,
};
use nccl_core::comm::Communicator;
use nccl_core::error::Result;
use nccl_core::memory::reserve;
use nccl_core::refuse;
use nccl_core::tensor::Tensor;

use super::counts::{incoming_reply, read_pairs, read_rows};
use super::lists::{put, read_list};
use super::outputs::{self, OutputArgument};
use super::submit::{Returned, submit};
use crate::api::cache;
use crate::api::call_options::{CallOptions, UnevenOptions};
use crate::api::communicators::{call_site, self_communicator};
use crate::api::state::State;
use crate::api::tensors::any_tensor;
use crate::ffi::{Lua, Replies, Reply, Value};

/// How many arguments it takes, without `self`.
pub fn arity(kind: Kind) -> i32 {
    2 + i32::from(kind.splits())
}

pub fn call_function(lua: &Lua, kind: Kind) -> Result<Replies> {
    call_on_lists(&Arguments::find(lua, kind, 1), None)
}

pub fn call_method(lua: &Lua, kind: Kind) -> Result<Replies> {
    let comm = self_communicator(lua)?;
    comm.check_open()?;
    let arguments = Arguments::find(lua, kind, 2);
    if comm.ranks().takes_lists {
        call_on_lists(&arguments, Some(comm))
    } else {
        call_in_world(&arguments, &comm)
    }
}

struct Arguments<'a> {
    lua: &'a Lua<'a>,
    kind: Kind,
    inputs: Value<'a>,
    /// Nil for the gathers, whose inputs say how many rows they have.
    counts: Value<'a>,
    options: Value<'a>,
}

impl<'a> Arguments<'a> {
    /// `first` is the position of the inputs.
    fn find(lua: &'a Lua<'a>, kind: Kind, first: i32) -> Self {
        State::of(lua).collector.collect_if_due(lua);
        Self {
            lua,
            kind,
            inputs: lua.arg(first),
            counts: if kind.splits() {
                lua.arg(first + 1)
            } else {
                lua.nil()
            },
            options: lua.arg(first + arity(kind) - 1),
        }
    }
}

/// A call whose arguments have been read.
struct ParsedCall<'a> {
    arguments: &'a Arguments<'a>,
    options: CallOptions,
    inputs: TensorList,
    outputs: TensorList,
    output_argument: Option<OutputArgument<'a>>,
    /// The option, which the call returns as it does a given output.
    incoming: Option<Value<'a>>,
}

fn rows_of(tensor: &Tensor) -> usize {
    tensor.shape().rows()
}

fn call_on_lists(arguments: &Arguments, comm: Option<Rc<Communicator>>) -> Result<Replies> {
    let kind = arguments.kind;
    let extra = UnevenOptions::find(arguments.options);
    let (mut inputs, mut outputs) = (TensorList::new(), TensorList::new());
    let mut devices = Devices::new();
    // A list with a tensor for every rank says where the ranks are.
    match (kind.scatters(), extra.output, &comm) {
        (false, ..) => {
            read_list(arguments.inputs, "inputs", &mut inputs)?;
            check_inputs(&inputs, "inputs", &mut devices)?;
        }
        (true, Some(list), _) => {
            read_list(list, "output", &mut outputs)?;
            check_inputs(&outputs, "output", &mut devices)?;
        }
        (true, None, Some(comm)) => devices.extend(comm.ranks().devices.iter().copied()),
        (true, None, None) => {
            refuse!(
                "the option output is needed, to say where the ranks are; it may be empty tensors"
            )
        }
    }
    let size = devices.len();
    let options = CallOptions::for_uneven(arguments.options, kind, size)?;

    let mut output_argument = extra.output.map(OutputArgument::List);
    if kind.scatters() {
        let input = any_tensor(arguments.inputs, "input")?;
        put(&mut inputs, options.root(), input);
    } else if kind.gathers()
        && let Some(output) = extra.output
    {
        put(&mut outputs, options.root(), any_tensor(output, "output")?);
        output_argument = Some(OutputArgument::Tensor(output));
    } else if let Some(list) = extra.output {
        read_list(list, "output", &mut outputs)?;
    }

    let comm = match comm {
        Some(comm) => comm,
        None => cache::communicator(arguments.lua, &devices)?,
    };
    if comm.ranks().size != size {
        refuse!(
            "the list has {size} tensors but the communicator has {} ranks",
            comm.ranks().size
        );
    }
    let counts = if kind.counts_pairs() {
        read_pairs(arguments.counts, extra.incoming, size)?
    } else if kind.splits() {
        Counts::OfRanks(read_rows(arguments.counts, "counts", size)?)
    } else if let Some(incoming) = extra.incoming {
        Counts::OfRanks(read_rows(incoming, "incoming", size)?)
    } else {
        Counts::OfRanks(inputs.iter().flatten().map(rows_of).collect())
    };
    let mut call = ParsedCall {
        arguments,
        options,
        inputs,
        outputs,
        output_argument,
        incoming: extra.incoming,
    };
    call.submit(&comm, &counts)
}

fn call_in_world(arguments: &Arguments, comm: &Rc<Communicator>) -> Result<Replies> {
    let (kind, ranks) = (arguments.kind, comm.ranks());
    let extra = UnevenOptions::find(arguments.options);
    let options = CallOptions::for_uneven(arguments.options, kind, ranks.size)?;
    let is_root = ranks.first == options.root();
    let has_output = is_root || !kind.ends_at_root();
    let output = if has_output { extra.output } else { None };
    let mut call = ParsedCall {
        arguments,
        options,
        inputs: TensorList::new(),
        outputs: TensorList::new(),
        output_argument: output.map(OutputArgument::Tensor),
        incoming: extra.incoming,
    };
    if is_root || !kind.scatters() || !arguments.inputs.is_nil() {
        let input = any_tensor(arguments.inputs, "input")?;
        call.inputs.push(Some(input));
    }
    if let Some(output) = output {
        call.outputs.push(Some(any_tensor(output, "output")?));
    }

    let mut sent = None;
    if kind.splits() {
        let rows = read_rows(arguments.counts, "counts", ranks.size)?;
        if !kind.joins() {
            return call.submit(comm, &Counts::OfRanks(rows));
        }
        sent = Some(rows);
    }
    let counts_from = |sent, incoming| match sent {
        Some(sent) => Counts::OfPairs(vec![PeerRows { sent, incoming }]),
        None => Counts::OfRanks(incoming),
    };
    if let Some(incoming) = extra.incoming {
        let incoming = read_rows(incoming, "incoming", ranks.size)?;
        call.submit(comm, &counts_from(sent, incoming))
    } else {
        let incoming = call.exchange_rows(comm, sent.as_deref())?;
        let outcome = call.submit(comm, &counts_from(sent, incoming.into()));
        outcome.map_err(|error| comm.fail_after_exchange(error))
    }
}

/// The exchange must not be made twice, so these functions cannot be tried again as a whole.
fn retry_after_collection<T>(lua: &Lua, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    reserve::retry_after_collection(|| State::of(lua).collector.force_collection(lua), attempt)
}

impl<'a> ParsedCall<'a> {
    fn request<'r>(&self, inputs: &'r TensorList, counts: Option<&'r Counts>) -> Request<'r> {
        Request {
            kind: self.arguments.kind,
            op: self.options.op(),
            root: self.options.root(),
            inputs,
            outputs: None,
            counts,
        }
    }

    /// Gives `incoming`. `sent` is the counts of an all-to-all.
    fn exchange_rows(&self, comm: &Rc<Communicator>, sent: Option<&[usize]>) -> Result<Vec<usize>> {
        let (lua, state) = (self.arguments.lua, State::of(self.arguments.lua));
        if state.is_in_group() || state.is_in_plan() {
            refuse!(
                "in a group or a plan it needs the option incoming, \
                 since it cannot wait for the other ranks' counts"
            );
        }
        self.options.mode()?;
        let mut request = self.request(&self.inputs, None);
        request.outputs = Some(&self.outputs);
        collective::check_before_exchange(&request, comm.ranks(), sent)?;
        let own_rows: Vec<_> = self.inputs.iter().flatten().map(rows_of).collect();
        retry_after_collection(lua, || {
            comm.exchange_rows(sent.unwrap_or(&own_rows), call_site(lua))
        })
    }

    fn submit(&mut self, comm: &Rc<Communicator>, counts: &Counts) -> Result<Replies> {
        let (lua, mode) = (self.arguments.lua, self.options.mode()?);
        let mut request = self.request(&self.inputs, Some(counts));
        if let Some(argument) = self.output_argument {
            outputs::resize_empty_torch7(&request, &mut self.outputs, argument, comm.ranks())?;
            request.outputs = Some(&self.outputs);
        }
        let takes_lists = comm.ranks().takes_lists;
        retry_after_collection(lua, || {
            reserve::check()?;
            submit(lua, comm, &request, mode, |checked| {
                let output = self.written(checked, takes_lists);
                if !request.kind.joins() {
                    return Returned::new_value(output);
                }
                let incoming = match self.incoming {
                    Some(given) => given.into(),
                    None => incoming_reply(counts, takes_lists),
                };
                Returned::Pair(Box::new([output, incoming]))
            })
        })
    }

    /// The call's first result.
    fn written(&self, checked: &mut Checked, takes_lists: bool) -> Reply {
        let mut new_outputs = checked.new_outputs.drain(..);
        match self.output_argument {
            Some(OutputArgument::Tensor(value) | OutputArgument::List(value)) => value.into(),
            None if takes_lists && !self.arguments.kind.gathers() => Reply::list(new_outputs),
            None => new_outputs.find_map(|output| output).into(),
        }
    }
}
