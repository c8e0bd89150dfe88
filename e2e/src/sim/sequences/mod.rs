//! These sequences break a careless version. A holds the address, and B and C are its standbys.

pub mod features;
mod surroundings;

use super::Expect::*;
use super::Fault::*;
use super::Who::{Agent, Operator};
use super::{Expect, Fault, Schedule, Shape, Step};

pub(super) const A: usize = 0;
pub(super) const B: usize = 1;
pub(super) const C: usize = 2;

/// Each step is its start and its length in milliseconds, and its fault.
pub(super) fn sequence(shape: Shape, steps: &[(u64, u64, Fault)], expect: &[Expect]) -> Schedule {
    Schedule {
        shape,
        steps: steps.iter().map(|&(at, lasts, fault)| Step { at, lasts, fault }).collect(),
        expect: expect.into(),
    }
}

pub fn all() -> Vec<(&'static str, Schedule)> {
    let usual = Shape::default();
    let many = Shape { services: 9, ..usual };
    let pair = Shape { nodes: 2, router: false, ..usual };
    let egress = Shape { services: 0, egress: true, ..usual };
    let pods = |static_pods| Shape { services: 0, control_plane: true, static_pods, ..usual };
    let steady = [ClaimsOnlyBy(vec![]), PlanStands, NothingDropped(true)];
    let to_b = [ClaimsOnlyBy(vec![B]), ServedAt(1000), EndsOn(B)];
    let beside = Shape { pods_beside: true, ..pods(0) };
    let routed = Shape { bgp: true, ..usual };
    let in_bulk = Shape { in_bulk: true, ..usual };
    let mut all = vec![
        (
            "A's label is handed over while A still reaches the API, and B is slow to report",
            sequence(in_bulk, &[(0, 9000, Cut(A)), (0, 3000, LateWatch(Agent(B)))], &to_b),
        ),
        (
            "B gets A's label, and dies before the assignment follows",
            sequence(
                in_bulk,
                &[(0, 9000, Crashed(A)), (0, 3000, LateWatch(Agent(B))), (500, 9000, Crashed(B))],
                &[ServedAt(1500), EndsOn(C)],
            ),
        ),
        (
            "B gets A's label, and A returns before the assignment follows",
            sequence(in_bulk, &[(0, 500, Cut(A)), (0, 3000, LateWatch(Agent(B)))], &[EndsOn(A)]),
        ),
        (
            "B gets A's label, and A's Node is deleted and made again",
            sequence(
                in_bulk,
                &[(0, 9000, Cut(A)), (0, 3000, LateWatch(Agent(B))), (500, 50, NodeDeleted(A))],
                &[ServedAt(1500)],
            ),
        ),
        (
            "A's agent stops for longer than an address lives, beside a static pod",
            sequence(
                beside,
                &[(0, 40_000, Stopped(Agent(A)))],
                &[ClaimsOnlyBy(vec![]), NothingDropped(true), EndsOn(A)],
            ),
        ),
        (
            "every agent stops, and then A dies, which leaves the address to the static pods",
            sequence(
                beside,
                &[
                    (0, 9000, Stopped(Agent(A))),
                    (0, 9000, Stopped(Agent(B))),
                    (0, 9000, Stopped(Agent(C))),
                    (2000, 9000, Crashed(A)),
                ],
                &[ServedAt(3000)],
            ),
        ),
        (
            "the assignment is deleted beside a static pod",
            sequence(
                beside,
                &[(0, 1, AssignmentDeleted)],
                &[ServedAt(1), ServedAt(50), ServedAt(500), ServedAt(3000)],
            ),
        ),
        (
            "A dies in a pool that announces by BGP",
            sequence(routed, &[(0, 9000, Crashed(A))], &[HeldAt(1000, B), EndsOn(B)]),
        ),
        (
            "A's agent restarts in a pool that announces by BGP",
            sequence(routed, &[(0, 1000, Stopped(Agent(A)))], &steady),
        ),
        (
            "B is cut off in a pool that announces by BGP",
            sequence(routed, &[(0, 9000, Cut(B))], &steady),
        ),
        (
            "one of A's addresses is deleted",
            sequence(many, &[(0, 5000, ServiceDeleted(0))], &[NothingDropped(false), PlanStands]),
        ),
        (
            "one of A's addresses is moved",
            sequence(many, &[(0, 5000, Move(B))], &[NothingDropped(false), EndsOn(B)]),
        ),
        (
            "the switch reboots with the API down",
            sequence(
                usual,
                &[(0, 40_000, ApiDown), (500, 25_000, SwitchOff)],
                &[ServedAt(27_000), EndsOn(A)],
            ),
        ),
        (
            "B's report lands after A has woken",
            sequence(
                usual,
                &[(0, 8000, SlowWrites(Agent(B))), (0, 2000, Paused(A, true))],
                &[ServedAt(1000), ServedAt(3500), PlanStands, EndsOn(A)],
            ),
        ),
        (
            "A's label write lands after the operator has cleaned its Node",
            sequence(
                usual,
                &[(0, 6000, SlowNodeWrites(Agent(A))), (10, 1, LabelRemoved), (1000, 1, Move(B))],
                &[EndsOn(B)],
            ),
        ),
        (
            "A decides to label itself by a watch that is behind",
            sequence(usual, &[(0, 9000, LatePlans(Agent(A))), (0, 9000, Cut(A))], &[EndsOn(B)]),
        ),
        (
            "A's label is removed and added again while its Cilium sees neither change",
            sequence(
                egress,
                &[(0, 9000, CiliumStalled(A)), (10, 1, Move(B)), (3000, 1, Move(A))],
                &[EndsOn(A)],
            ),
        ),
        (
            "the leader dies with A, whose CiliumNode keeps its Services' labels",
            sequence(
                Shape { services: 6, ..egress },
                &[(0, 20_000, Stopped(Operator(0))), (0, 20_000, Crashed(A))],
                &[],
            ),
        ),
        ("A's link dies", sequence(usual, &[(0, 15_000, Cut(A))], &to_b)),
        ("B's link dies", sequence(usual, &[(0, 15_000, Cut(B))], &steady)),
        ("A of a pair loses carrier", sequence(pair, &[(0, 15_000, NoCarrier(A))], &to_b)),
        ("A of a pair is cut off", sequence(pair, &[(0, 15_000, Cut(A))], &[ServedAt(1000)])),
        (
            "B of a pair is cut off",
            sequence(pair, &[(0, 15_000, Cut(B))], &[ServedAt(1000), PlanStands, EndsOn(A)]),
        ),
        (
            "C is slow to take a planned move",
            sequence(
                usual,
                &[(0, 1500, LateWatch(Agent(C))), (0, 1500, Frozen(Agent(C))), (10, 1, Move(C))],
                &[ClaimsOnlyBy(vec![C]), EndsOn(C)],
            ),
        ),
        (
            "A cannot hear of a planned move",
            sequence(
                usual,
                &[(0, 9000, NoApi(Agent(A))), (10, 1, Move(C))],
                &[ClaimsOnlyBy(vec![C]), HeldAt(500, C), EndsOn(C)],
            ),
        ),
        (
            "B loses the API, and the address is deleted",
            sequence(
                usual,
                &[(0, 50_000, NoApi(Agent(B))), (100, 60_000, ServiceDeleted(0))],
                &[ClaimsOnlyBy(vec![A, C, B])],
            ),
        ),
        (
            "B loses the API, and the address goes to another Service",
            sequence(
                usual,
                &[(0, 150_000, NoApi(Agent(B))), (100, 140_000, ServiceDeleted(0))],
                &[],
            ),
        ),
        (
            "B misses the address's end, and is back on the wire long after it",
            sequence(
                usual,
                &[
                    (0, 55_000, NoApi(Agent(B))),
                    (0, 45_000, Cut(B)),
                    (100, 60_000, ServiceDeleted(0)),
                ],
                &[],
            ),
        ),
        (
            "B misses the address's end on the wire too",
            sequence(
                usual,
                &[
                    (0, 20_000, NoApi(Agent(B))),
                    (0, 2000, Cut(B)),
                    (100, 30_000, ServiceDeleted(0)),
                ],
                &[],
            ),
        ),
        (
            "B stands in with the API down, and dies too",
            sequence(
                usual,
                &[(0, 9000, ApiDown), (100, 20_000, Crashed(A)), (3000, 20_000, Crashed(B))],
                &[ServedAt(450), ServedAt(3350), EndsOn(C)],
            ),
        ),
        (
            "the API returns after ten minutes, to one agent after another",
            sequence(
                usual,
                &[
                    (0, 600_000, ApiDown),
                    (1, 620_000, NoApi(Agent(A))),
                    (1, 605_000, NoApi(Agent(B))),
                ],
                &steady,
            ),
        ),
        (
            "B is paused and wakes",
            sequence(
                usual,
                &[(0, 3000, Paused(B, false)), (5000, 3000, Frozen(Agent(B)))],
                &steady,
            ),
        ),
        (
            "A's agent is frozen",
            sequence(
                Shape { ipv6: true, ..usual },
                &[(0, 30_000, Frozen(Agent(A)))],
                &[ServedAt(21_000), EndsOn(B)],
            ),
        ),
        (
            "B starts afresh while A's agent is frozen",
            sequence(
                Shape { ipv6: true, ..usual },
                &[(0, 9000, Frozen(Agent(A))), (100, 1000, Cut(B))],
                &steady,
            ),
        ),
        (
            "A's agent restarts",
            sequence(usual, &[(0, 9000, ApiDown), (100, 5000, Stopped(Agent(A)))], &steady),
        ),
        (
            "the switch answers ARP for dead A",
            sequence(Shape { suppression: true, ..usual }, &[(0, 15_000, Crashed(A))], &to_b),
        ),
        (
            "a firewall drops echo from midway",
            sequence(usual, &[(0, 30_000, EchoDropped(A))], &steady),
        ),
        (
            "a firewall drops echo from the start, and A dies",
            sequence(
                usual,
                &[
                    (0, 30_000, EchoDropped(A)),
                    (0, 100, Stopped(Agent(B))),
                    (0, 100, Stopped(Agent(C))),
                    (5000, 9000, Crashed(A)),
                ],
                &[ServedAt(5500)],
            ),
        ),
        (
            "A's frames to B are lost",
            sequence(usual, &[(0, 9000, OneWay(A, B))], &[ServedAt(12_000)]),
        ),
        ("A hears nothing", sequence(usual, &[(0, 9000, Deaf(A))], &to_b)),
        ("nobody hears A", sequence(usual, &[(0, 9000, Mute(A))], &to_b)),
        (
            "a partition heals with the API down",
            sequence(usual, &[(0, 9000, ApiDown), (100, 2000, Cut(A))], &[ServedAt(3200)]),
        ),
        (
            "three static pods become ready at once",
            sequence(
                pods(3),
                &[(0, 1000, Crashed(A)), (0, 1000, Crashed(B)), (0, 1000, Crashed(C))],
                &[ServedAt(4000)],
            ),
        ),
        (
            "one node has only a static pod",
            sequence(
                pods(1),
                &[(0, 9000, Crashed(A)), (3000, 3000, Crashed(B))],
                &[ServedAt(1000), ServedAt(4000)],
            ),
        ),
        (
            "two static pods that have never met both have it",
            sequence(pods(3), &[(0, 9000, NoCarrier(A)), (20, 5000, Mute(C))], &[ServedAt(6500)]),
        ),
        (
            "the address is removed while A's agent is frozen",
            sequence(
                usual,
                &[(0, 6000, Frozen(Agent(A))), (1000, 1, AddressRemoved)],
                &[EndsOn(B)],
            ),
        ),
        (
            "a freed address is asked to move",
            sequence(
                Shape { nodes: 4, ..usual },
                &[
                    (0, 1000, SlowNodeWrites(Operator(0))),
                    (500, 1, ServiceDeleted(0)),
                    (800, 1, Move(3)),
                ],
                &[],
            ),
        ),
        (
            "A wakes before its heir has missed it",
            sequence(
                Shape { services: 4, router: false, ..usual },
                &[(75, 949, ApiDown), (217, 865, Paused(A, false))],
                &[],
            ),
        ),
        (
            "B wakes, and C hears of another address before it has asked",
            sequence(
                Shape { services: 4, ..usual },
                &[
                    (407, 83, Drained(A)),
                    (425, 3467, NoApi(Agent(C))),
                    (443, 1410, Paused(B, true)),
                ],
                &[],
            ),
        ),
        (
            "the assignment is deleted while nobody leads and B's label is on its way",
            sequence(
                usual,
                &[
                    (13, 13_970, SlowNodeWrites(Agent(B))),
                    (18, 1, Stopped(Operator(0))),
                    (124, 962, NoCarrier(A)),
                    (1760, 1, AssignmentDeleted),
                ],
                &[EndsOn(B)],
            ),
        ),
        (
            "the assignment is deleted just as its holder is drained",
            sequence(usual, &[(0, 10, Drained(A)), (2, 1, AssignmentDeleted)], &[]),
        ),
        (
            "no API server is ready",
            sequence(
                pods(0),
                &[
                    (0, 9000, ApiServerUnready(B)),
                    (0, 9000, ApiServerUnready(C)),
                    (100, 9500, ApiServerUnready(A)),
                ],
                &steady,
            ),
        ),
        (
            "the leader dies with A",
            sequence(usual, &[(0, 20_000, Stopped(Operator(0))), (0, 20_000, Crashed(A))], &to_b),
        ),
        (
            "two replicas believe that they lead",
            sequence(
                many,
                &[
                    (0, 14_000, SlowWrites(Operator(0))),
                    (0, 16_000, LateWatch(Operator(0))),
                    (100, 1000, ServiceDeleted(1)),
                    (12_000, 9000, Crashed(A)),
                ],
                &[],
            ),
        ),
    ];
    all.extend(surroundings::neighbours());
    all.extend(surroundings::old_plans());
    all.extend(surroundings::bad_links());
    all.extend(surroundings::sick_cluster());
    all.extend(surroundings::truth());
    all
}
