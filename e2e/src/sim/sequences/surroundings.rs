//! These sequences have other hosts, old plans, bad links, or a cluster that is partly sick.

use super::{A, B, C, sequence};
use crate::sim::Expect::*;
use crate::sim::Fault::{self, *};
use crate::sim::Who::{Agent, Operator};
use crate::sim::{Schedule, Shape};

pub fn neighbours() -> Vec<(&'static str, Schedule)> {
    let usual = Shape::default();
    let routed = Shape { bgp: true, ..Shape::default() };
    let steady = [ClaimsOnlyBy(vec![]), PlanStands, NothingDropped(true)];
    vec![
        (
            "a host answers for a new address after 40 ms",
            sequence(usual, &[(0, 9000, Occupied(40))], &[]),
        ),
        (
            "a host answers for a new address after 500 ms",
            sequence(usual, &[(0, 9000, Occupied(500))], &[]),
        ),
        (
            "that host has been there for two seconds when the address is given out",
            sequence(usual, &[(0, 9000, Occupied(500)), (500, 1500, ApiDown)], &[]),
        ),
        (
            "a host has a new address that is to be routed",
            sequence(routed, &[(0, 9000, Occupied(300))], &[]),
        ),
        (
            "the same, and B cannot hear that host",
            sequence(routed, &[(0, 9000, Occupied(300)), (900, 2000, Deaf(B))], &[]),
        ),
        ("a host takes a served address", sequence(usual, &[(0, 25_000, Duplicate(0))], &steady)),
        (
            "a host takes the address, and A dies",
            sequence(
                usual,
                &[(0, 9000, Duplicate(0)), (2000, 20_000, Crashed(A))],
                &[ServedAt(11_000)],
            ),
        ),
        (
            "adding an address fails on the first standby",
            sequence(usual, &[(0, 9000, AddFails(B)), (100, 9000, Crashed(A))], &[HeldAt(1000, C)]),
        ),
        (
            "removing the address fails in a planned move",
            sequence(usual, &[(0, 9000, RemoveFails(A)), (100, 1, Move(C))], &[ServedAt(5000)]),
        ),
        (
            "removing the address fails once in a conflict",
            sequence(usual, &[(0, 800, Mute(A)), (0, 1200, RemoveFails(A))], &[ServedAt(2000)]),
        ),
    ]
}

pub fn old_plans() -> Vec<(&'static str, Schedule)> {
    let usual = Shape::default();
    let routed = Shape { bgp: true, ..Shape::default() };
    let away = |fault| {
        [(0, 150_000, fault), (100, 170_000, NoApi(Agent(A))), (2000, 180_000, ServiceDeleted(0))]
    };
    let power_cut = [
        (0, 600_000, Crashed(A)),
        (0, 600_000, Crashed(B)),
        (0, 600_000, Crashed(C)),
        (0, 610_000, ApiDown),
    ];
    vec![
        (
            "A is off for 150 s, and boots with a freed address in its plan",
            sequence(usual, &away(Crashed(A)), &[]),
        ),
        ("the same with BGP", sequence(routed, &away(Crashed(A)), &[])),
        ("A's agent is frozen for as long", sequence(usual, &away(Frozen(Agent(A))), &[])),
        ("it is frozen for as long with BGP", sequence(routed, &away(Frozen(Agent(A))), &[])),
        (
            "A's disk fails, the address is freed, and A's agent restarts with no API",
            sequence(
                usual,
                &[
                    (0, 20_000, DiskFails(A)),
                    (100, 30_000, ServiceDeleted(0)),
                    (3000, 9000, NoApi(Agent(A))),
                    (3000, 1000, Stopped(Agent(A))),
                ],
                &[],
            ),
        ),
        (
            "A's clock stands still for 150 s, while its address is freed and given out again",
            sequence(
                Shape { nodes: 4, ..usual },
                &[
                    (0, 150_000, Paused(A, true)),
                    (0, 160_000, NoApi(Agent(A))),
                    (10, 135_000, ServiceDeleted(0)),
                ],
                &[],
            ),
        ),
        (
            "a routed address is freed while B has no API, and A dies long after",
            sequence(
                routed,
                &[
                    (0, 190_000, NoApi(Agent(B))),
                    (100, 200_000, ServiceDeleted(0)),
                    (170_000, 9000, Crashed(A)),
                ],
                &[],
            ),
        ),
        (
            "the whole cluster has no power for ten minutes",
            sequence(usual, &power_cut, &[ServedAt(614_000)]),
        ),
        (
            "the same with the control plane's address",
            sequence(
                Shape { services: 0, control_plane: true, pods_beside: true, ..usual },
                &power_cut,
                &[ServedAt(604_000)],
            ),
        ),
        (
            "with the API down, A dies while the agents of B and C restart",
            sequence(
                usual,
                &[
                    (0, 30_000, ApiDown),
                    (100, 3000, Stopped(Agent(B))),
                    (100, 3000, Stopped(Agent(C))),
                    (500, 30_000, Crashed(A)),
                ],
                &[ServedAt(7000)],
            ),
        ),
    ]
}

pub fn bad_links() -> Vec<(&'static str, Schedule)> {
    let usual = Shape::default();
    let slow = (0, 9000, SlowWire(48));
    let blips: Vec<_> =
        (0..24).map(|number| (1000 * number, 400, Cut([A, B, C][number as usize % 3]))).collect();
    let flaps: Vec<_> = (0..12).map(|number| (5000 * number, 1500, Cut(A))).collect();
    vec![
        (
            "frames take 48 ms in a planned move",
            sequence(usual, &[slow, (0, 9000, NoApi(Agent(A))), (10, 1, Move(C))], &[]),
        ),
        (
            "frames take 48 ms, and a static pod dies",
            sequence(
                Shape { nodes: 4, services: 0, control_plane: true, static_pods: 4, ..usual },
                &[slow, (1000, 5000, Crashed(A))],
                &[],
            ),
        ),
        (
            "frames take 48 ms, and A hears nothing for a moment",
            sequence(usual, &[slow, (500, 1200, Deaf(A)), (2900, 3000, Crashed(B))], &[]),
        ),
        ("each node's link in turn fails for 400 ms", sequence(usual, &blips, &[ClaimsAtMost(8)])),
        (
            "round trips take up to 300 ms",
            sequence(usual, &[(0, 45_000, SlowWire(150))], &[ClaimsAtMost(5)]),
        ),
        (
            "A's link fails every five seconds for a minute, in a pool that rebalances",
            sequence(Shape { services: 3, rebalance: true, ..usual }, &flaps, &[ClaimsAtMost(8)]),
        ),
    ]
}

pub fn sick_cluster() -> Vec<(&'static str, Schedule)> {
    let usual = Shape::default();
    let many = Shape { services: 6, ..Shape::default() };
    let steady = [ClaimsOnlyBy(vec![]), PlanStands, NothingDropped(true)];
    let wave = |fault: fn(usize) -> Fault| {
        [(0, 45_000, fault(A)), (0, 46_500, fault(B)), (0, 48_000, fault(C))]
    };
    let reversed = [(0, 48_000, NotReady(A)), (0, 46_500, NotReady(B)), (0, 45_000, NotReady(C))];
    let standbys_throttled =
        [(0, 200_000, Throttled(B)), (0, 200_000, Throttled(C)), (180_000, 30_000, Cut(A))];
    let late_agents = [
        (0, 20_000, ApiDown),
        (1, 26_000, NoApi(Agent(A))),
        (1, 26_000, NoApi(Agent(B))),
        (1, 26_000, NoApi(Agent(C))),
    ];
    let control_plane = Shape { services: 0, control_plane: true, ..usual };
    vec![
        ("every agent is throttled for 45 s", sequence(many, &wave(Throttled), &steady)),
        (
            "the same, and A is cut off",
            sequence(
                usual,
                &[&wave(Throttled)[..], &[(40_000, 9000, Cut(A))]].concat(),
                &[HeldAt(40_400, B)],
            ),
        ),
        (
            "the standbys are throttled for longer than moves are held",
            sequence(usual, &standbys_throttled, &[ServedAt(180_400)]),
        ),
        (
            "the agents' Leases are refused",
            sequence(
                many,
                &[(0, 90_000, LeasesRefused)],
                &[&steady[..], &[ReadyAt(80_000, true)]].concat(),
            ),
        ),
        (
            "the agents reach the API a little later than the operator after an outage",
            sequence(usual, &late_agents, &[ReadyAt(25_000, true)]),
        ),
        (
            "every Node goes NotReady, and they return one by one",
            sequence(many, &reversed, &steady),
        ),
        (
            "A alone goes NotReady",
            sequence(usual, &[(0, 20_000, NotReady(A))], &[HeldAt(9000, A), EndsOn(B)]),
        ),
        (
            "writes take 9 s, the leader stops, and the address is asked to move",
            sequence(
                usual,
                &[
                    (0, 150_000, SlowApi(9000)),
                    (0, 150_000, Stopped(Operator(0))),
                    (10, 1, Move(C)),
                ],
                &[HeldAt(140_000, C)],
            ),
        ),
        (
            "Node writes are refused, and a Local Service's pod moves",
            sequence(
                Shape { local: true, ..usual },
                &[
                    (0, 20_000, NodeWritesRefused),
                    (100, 30_000, PodsGone(A)),
                    (100, 30_000, PodsGone(B)),
                ],
                &[HeldAt(3000, C), ReadyAt(4000, true)],
            ),
        ),
        (
            "etcd is restored from before a takeover",
            sequence(
                usual,
                &[(0, 5000, Restore), (100, 20_000, Crashed(A))],
                &[ClaimsOnlyBy(vec![B]), EndsOn(B)],
            ),
        ),
        (
            "etcd is restored from before a planned move",
            sequence(usual, &[(0, 5000, Restore), (100, 1, Move(C))], &[ServedAt(7000)]),
        ),
        (
            "etcd is restored from before a Service was replaced",
            sequence(many, &[(0, 9000, Restore), (100, 2000, ServiceDeleted(0))], &[]),
        ),
        (
            "notices are dropped, and A's API server dies",
            sequence(
                control_plane,
                &[(0, 20_000, NoticesDropped), (6000, 9000, ApiServerUnready(A))],
                &[HeldAt(9000, B)],
            ),
        ),
    ]
}

pub fn truth() -> Vec<(&'static str, Schedule)> {
    let usual = Shape::default();
    let local = Shape { local: true, ..Shape::default() };
    let everywhere = |fault: fn(usize) -> Fault| {
        [(0, 40_000, fault(A)), (0, 40_000, fault(B)), (0, 40_000, fault(C))]
    };
    let alone = |fault| [(0, 30_000, PodsGone(B)), (0, 30_000, PodsGone(C)), (5000, 9000, fault)];
    let stays_red = [ReadyAt(1000, false), ReadyAt(39_000, false), ClaimsOnlyBy(vec![])];
    vec![
        ("the Service has no pods", sequence(usual, &everywhere(PodsGone), &stays_red)),
        ("no node's proxy works", sequence(usual, &everywhere(ProxyDown), &stays_red)),
        (
            "A's proxy fails",
            sequence(
                usual,
                &[(0, 20_000, ProxyDown(A))],
                &[ReadyAt(1000, false), HeldAt(9000, A), ReadyAt(12_000, true), EndsOn(B)],
            ),
        ),
        (
            "every agent stops",
            sequence(usual, &everywhere(|node| Stopped(Agent(node))), &[ReadyAt(19_000, false)]),
        ),
        (
            "a holder with no standby crashes",
            sequence(local, &alone(Crashed(A)), &[ReadyAt(4000, true), ReadyAt(9000, false)]),
        ),
        (
            "a holder with no standby is cut off",
            sequence(local, &alone(Cut(A)), &[ReadyAt(9000, false), ReadyAt(17_000, true)]),
        ),
        (
            "a node that watches such a holder is cut off",
            sequence(local, &alone(Cut(B)), &[ReadyAt(10_000, true), ReadyAt(14_600, true)]),
        ),
    ]
}
