//! The side channel to the ranks of other machines, through the world's store.
//!
//! | record | who writes it, and when |
//! | --- | --- |
//! | presence | each rank, from its meeting until it leaves or dies |
//! | report | each rank, when a launch has stalled for a while or has failed |
//! | first cause | the first rank to fail, before it closes any connection. It outlives that rank |
//! | left | a rank that leaves without a failure, so that its absence is not taken for its death |
//! | gone | a rank whose connection to another has broken, for a store that cannot see deaths |
//! | abort | the first rank that is about to abort NCCL with calls in flight. It outlives that rank |
//!
//! No request is waited for beyond a moment. The calls' own deadlines cover a store that is down.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Report;
use crate::bootstrap::store::KEPT_SUFFIX;
use crate::bootstrap::{StoreHandle, presence_key};

/// Held by the one rank of a large world that reads every report.
const INQUIRY_KEY: &str = "inquiry";
/// Up to here, every rank that is overdue may read every report.
const MAX_INQUIRING_RANKS: usize = 64;
/// How long the others wait for that one's finding.
const INQUIRY_TIME: Duration = Duration::from_millis(400);
/// How many ranks one poll asks about. Polls take turns at the rest.
const RANKS_PER_POLL: usize = 2;

/// What the store says of other machines' ranks.
#[derive(Default)]
pub struct RemoteView {
    pub first_failure: Option<(usize, Box<Report>)>,
    /// For each rank that was asked about.
    pub reports: Vec<(usize, Option<Box<Report>>)>,
    /// The ranks whose presence has vanished, or whose connection has broken.
    pub gone: Vec<usize>,
}

#[derive(Default)]
struct Polls {
    last: Option<Instant>,
    count: usize,
}

pub struct RemotePeers {
    store: StoreHandle,
    /// In the name of each kept record, which a later job of the same name may otherwise find.
    nonce: u64,
    /// Whether every rank is known to have written its presence, even before any call.
    have_met_in_store: bool,
    poll_interval: Duration,
    polls: Mutex<Polls>,
}

fn report_key(rank: usize) -> String {
    format!("report.{rank}")
}

pub(super) fn gone_key(rank: usize) -> String {
    format!("gone.{rank}")
}

fn notice(rank: usize, report: &Report) -> Vec<u8> {
    [&(rank as u32).to_le_bytes(), bytemuck::bytes_of(report)].concat()
}

fn parse_notice(notice: &[u8]) -> Option<(usize, Box<Report>)> {
    let (rank, report) = notice.split_first_chunk()?;
    Some((
        u32::from_le_bytes(*rank) as usize,
        Box::new(Report::parse(report)?),
    ))
}

impl RemotePeers {
    /// `store` holds the presence of `rank`.
    pub fn new(
        store: StoreHandle,
        rank: usize,
        nonce: u64,
        have_met_in_store: bool,
        poll_interval: Duration,
    ) -> Self {
        Self {
            store,
            nonce,
            have_met_in_store,
            poll_interval,
            // Ranks that poll the same peers start at different ones.
            polls: Mutex::new(Polls {
                last: None,
                count: rank,
            }),
        }
    }

    /// How often each rank may look into the store.
    pub fn poll_interval(&self) -> Duration {
        self.poll_interval
    }

    pub(super) fn store(&self) -> &StoreHandle {
        &self.store
    }

    pub(super) fn kept_key(&self, name: &str) -> String {
        format!("{name}.{:016x}{KEPT_SUFFIX}", self.nonce)
    }

    fn cause_key(&self) -> String {
        self.kept_key("cause")
    }

    fn left_key(&self, rank: usize) -> String {
        self.kept_key(&format!("left.{rank}"))
    }

    /// For a rank that has finished all its calls, before it closes the store.
    pub(super) fn publish_leaving(&self, rank: usize) {
        let key = self.left_key(rank);
        self.store.submit(move |store| store.claim(&key, &[1]));
    }

    pub(super) fn publish(&self, rank: usize, report: &Report) {
        let report = bytemuck::bytes_of(report).to_vec();
        self.store
            .submit(move |store| store.set(&report_key(rank), &report));
    }

    /// Returns at once.
    pub(super) fn publish_failure(&self, rank: usize, report: &Report) {
        let (key, notice) = (self.cause_key(), notice(rank, report));
        self.store.submit(move |store| store.claim(&key, &notice));
        self.publish(rank, report);
    }

    /// Waits a moment for what has been published to reach the store.
    pub fn flush(&self) {
        self.store.ask(|_| Ok(()));
    }

    /// Reads the first cause, and the reports and presence of some ranks.
    fn look(&self, ranks: &[usize], has_reports: bool) -> Option<RemoteView> {
        let reported = if has_reports { ranks } else { &[] };
        // The cause is read last, since a rank that is found gone has written any before.
        let presences = ranks.iter().map(|&rank| presence_key(rank));
        let reports = reported.iter().map(|&rank| report_key(rank));
        let keys: Vec<_> = presences.chain(reports).chain([self.cause_key()]).collect();
        let mut values = self
            .store
            .ask(move |store| store.get_many(&keys))?
            .into_iter();

        let mut view = RemoteView::default();
        for &rank in ranks {
            if values.next()?.is_none() {
                view.gone.push(rank);
            }
        }
        for &rank in reported {
            let report = values.next()?.and_then(|bytes| Report::parse(&bytes));
            view.reports.push((rank, report.map(Box::new)));
        }
        view.first_failure = values.next()?.and_then(|notice| parse_notice(&notice));
        Some(view)
    }

    /// Looks at some of the ranks that a stalled launch waits for, unless it is too soon.
    pub(super) fn poll(&self, awaited: &[usize], has_reports: bool) -> RemoteView {
        let mut polls = self.polls.lock();
        if polls
            .last
            .is_some_and(|last| last.elapsed() < self.poll_interval)
        {
            return RemoteView::default();
        }
        polls.last = Some(Instant::now());
        polls.count += 1;
        let turn = polls.count % awaited.len().div_ceil(RANKS_PER_POLL).max(1);
        let ranks = awaited.chunks(RANKS_PER_POLL).nth(turn).unwrap_or_default();
        let mut view = self.look(ranks, has_reports).unwrap_or_default();
        // A rank may leave as soon as it has sent its part, which can be long on its way.
        view.gone.retain(|&rank| {
            let key = self.left_key(rank);
            self.store.ask(move |store| store.get(&key)) == Some(None)
        });
        view
    }

    /// For ranks whose connections have broken.
    pub(super) fn explain_disconnection(&self, ranks: &[usize]) -> RemoteView {
        let Some(mut view) = self.look(&[], false) else {
            return RemoteView {
                gone: ranks.to_vec(),
                ..RemoteView::default()
            };
        };
        view.gone = ranks.to_vec();
        if view.first_failure.is_none() {
            for &rank in ranks {
                self.store
                    .submit(move |store| store.claim(&gone_key(rank), &[1]));
            }
        }
        view
    }

    /// Looks at all of `ranks`. Those of a large world fail together, and would swamp the store if
    /// each did, so one looks and the others wait for its finding.
    pub(super) fn inquire(&self, ranks: &[usize]) -> RemoteView {
        if ranks.len() > MAX_INQUIRING_RANKS
            && self.store.ask(|store| store.claim(INQUIRY_KEY, &[1])) == Some(false)
        {
            let keys = [self.cause_key()];
            self.store.ask(move |store| store.wait(&keys, INQUIRY_TIME));
            return self.look(&[], false).unwrap_or_default();
        }
        self.look(ranks, true).unwrap_or_else(|| RemoteView {
            reports: ranks.iter().map(|&rank| (rank, None)).collect(),
            ..RemoteView::default()
        })
    }

    /// For a world that is still connecting: a rank that has died or given up, if a poll of `ranks`
    /// finds one.
    pub fn find_lost(&self, ranks: &[usize]) -> Option<usize> {
        let view = self.poll(if self.have_met_in_store { ranks } else { &[] }, false);
        let Some((first_failed, report)) = view.first_failure else {
            return view.gone.first().copied();
        };
        let blamed = report
            .failure()
            .and_then(|cause| cause.blamed().first().copied());
        Some(blamed.unwrap_or(first_failed))
    }

    /// Says that `rank` is about to abort, unless another rank has.
    pub(super) fn post_abort_notice(&self, rank: usize, report: &Report) {
        let (key, notice) = (self.kept_key("abort"), notice(rank, report));
        self.store.submit(move |store| store.claim(&key, &notice));
    }

    /// The rank that has posted a notice, and its report.
    pub(super) fn abort_notice(&self) -> Option<(usize, Box<Report>)> {
        let key = self.kept_key("abort");
        parse_notice(&self.store.ask(move |store| store.get(&key))??)
    }

    /// Takes this rank's presence and its other records out of the store.
    pub(super) fn close(&self) {
        self.store.close();
    }
}
