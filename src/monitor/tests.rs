//! The program's thread and the watchdog share a monitor, and either can be preempted at any point.
//! Each test plays one such order on a single thread.

use super::*;
use crate::bootstrap::file_store::FileStore;
use crate::bootstrap::{PeerInfo, PeerTable, Segment, StoreHandle, Terms};
use crate::collective::{self, Kind, Request, Site};
use crate::device::{DType, Device, Op};
use crate::error;
use crate::settings::Backend;
use crate::tensor::{Shape, Tensor};

const TIMEOUT: Duration = Duration::from_secs(5);

fn world_of_one() -> Peers {
    let mut segment = Segment::create().unwrap();
    segment.grow(StatusSegment::bytes(1)).unwrap();
    let terms = Terms::new(1, Backend::Cpu, None, false);
    let table = PeerTable::new(&[PeerInfo::new(terms, 0, None, &segment, None)]);
    Peers::new(0, table, StatusSegment::map(&segment, 1).unwrap())
}

/// Of rank 0 of 2.
fn all_reduce() -> Call {
    let device = Device::for_test();
    let tensor = Tensor::zeros(Shape::new(&[4]).unwrap(), DType::F32, device).unwrap();
    let request = Request {
        kind: Kind::AllReduce,
        op: Op::Sum,
        root: 0,
        inputs: &[Some(tensor)],
        outputs: None,
        counts: None,
    };
    collective::check(&request, &Ranks::of_world(0, 2, device), Site::UNKNOWN)
        .unwrap()
        .call
}

fn cause_in(report: &Report) -> Option<String> {
    report.failure().map(|cause| cause.to_string())
}

#[test]
fn a_report_from_before_a_failure_does_not_replace_it() {
    let folder = tempfile::tempdir().unwrap();
    let store = FileStore::open(Some(folder.path()), "job").unwrap();
    let store = StoreHandle::without_thread(Box::new(store));
    let mut peers = world_of_one();
    peers.set_remote(RemotePeers::new(store, 0, 1, false, TICK));
    let monitor = Monitor::new(0, 1, TIMEOUT, Some(peers));
    let peers = monitor.peers.as_ref().unwrap();

    let earlier = monitor.report();
    monitor.fail(error!(Closed, "aborted"));
    peers.publish(&earlier, Audience::AllMachines);

    assert_eq!(cause_in(&peers.report(0).unwrap()).unwrap(), "aborted");
    let (_, in_store) = peers.remote().unwrap().inquire(&[0]).reports.remove(0);
    assert_eq!(cause_in(&in_store.unwrap()).unwrap(), "aborted");
}

#[test]
fn a_taint_comes_with_a_failure_that_its_own_thread_has_yet_to_publish() {
    let monitor = Monitor::new(0, 1, TIMEOUT, Some(world_of_one()));
    let peers = monitor.peers.as_ref().unwrap();

    monitor.progress.fail(error!(Closed, "aborted"));
    monitor.taint();

    assert!(peers.is_tainted(0));
    assert_eq!(peers.state(0), Some(RankState::Failed));
    assert_eq!(cause_in(&peers.report(0).unwrap()).unwrap(), "aborted");
}

#[test]
fn a_launch_does_not_inherit_the_stall_of_the_one_before() {
    let monitor = Monitor::new(0, 2, TIMEOUT, None);
    let is_overdue = |sequence| {
        let verdict = monitor.inspect(sequence, TIMEOUT, Pacing::Free);
        matches!(verdict, Err(Fault::BlindTimeout { .. }))
    };
    let watched = monitor.begin(&[all_reduce()], true);
    assert!(is_overdue(watched));

    monitor.complete(watched);
    let next = monitor.begin(&[all_reduce()], true);

    assert!(!is_overdue(watched));
    assert!(is_overdue(next));
}
