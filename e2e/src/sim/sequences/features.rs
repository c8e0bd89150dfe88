//! These sequences have lasting partitions, connections, selected pods, BGP sessions, DHCP or UPnP.
//! Those that meet a known fault must still keep every other promise.

use super::{A, B, C, sequence};
use crate::sim::Expect::*;
use crate::sim::Fault::*;
use crate::sim::Lan::{First, Second};
use crate::sim::Who::Agent;
use crate::sim::{Features, Schedule, Shape};

pub fn all() -> Vec<(&'static str, Schedule)> {
    let probes = Features { probes: true, ..Features::default() };
    let with = |features| Shape { features, ..Shape::default() };
    let usual = with(probes);
    let pair = Shape { nodes: 2, ..usual };
    let two_links = Shape { services: 2, ..with(Features { two_links: true, ..probes }) };
    let drains = with(Features { connections: true, ..probes });
    let replicates = with(Features { replicate: true, ..drains.features });
    let spreads =
        Shape { local: true, nodes: 4, ..with(Features { spread: true, ..drains.features }) };
    let blinks = [0, 3000, 6000, 9000].map(|at| (at, 300, Cut(C)));
    let selects = Shape { services: 0, ..with(Features { selectors: true, ..probes }) };
    let peers = Shape { bgp: true, ..with(Features { sessions: true, ..probes }) };
    let leases = with(Features { dhcp: true, ..probes });
    let forwards = with(Features { upnp: true, ..probes });
    let apart = [(0, 120_000, Apart(A, B, First))];
    let one_way = [(0, 60_000, OneWay(A, B))];
    let returns = [(0, 3000, Cut(A)), (60_000, 1, Move(A)), (65_000, 1, Move(C))];
    vec![
        (
            "A has connections open, and loses only the API",
            sequence(drains, &[(0, 45_000, NoApi(Agent(A)))], &[]),
        ),
        (
            "a node with a pod dies while the API is down",
            sequence(drains, &[(0, 9000, ApiDown), (100, 8000, Crashed(C))], &[]),
        ),
        (
            "a node with a pod is silent for 300 ms every few seconds",
            sequence(drains, &blinks, &[EndsOn(A)]),
        ),
        (
            "a node with a share is silent for 300 ms every few seconds",
            sequence(spreads, &blinks, &[EndsOn(A)]),
        ),
        (
            "half of the nodes fall silent at once",
            sequence(
                Shape { nodes: 8, ..drains },
                &[4, 5, 6, 7].map(|node| (0, 3000, Cut(node))),
                &[EndsOn(A)],
            ),
        ),
        (
            "the holder of a spread address dies",
            sequence(spreads, &[(0, 25_000, Crashed(A))], &[EndsOn(B)]),
        ),
        (
            "pods come and go under a spread address that moves",
            sequence(
                spreads,
                &[
                    (0, 4000, PodsGone(B)),
                    (2000, 9000, PodsGone(A)),
                    (3000, 1, Move(C)),
                    (7000, 1, Move(B)),
                ],
                &[],
            ),
        ),
        (
            "the shares change, and A dies before B has heard of it",
            sequence(
                spreads,
                &[
                    (0, 12_000, LatePlans(Agent(B))),
                    (10, 20_000, PodsGone(C)),
                    (2000, 20_000, Crashed(A)),
                ],
                &[],
            ),
        ),
        (
            "A and B cannot reach each other for minutes",
            sequence(usual, &apart, &[ClaimsAtMost(2)]),
        ),
        ("A's frames to B are lost for a minute", sequence(usual, &one_way, &[ClaimsAtMost(2)])),
        ("the only two nodes cannot reach each other", sequence(pair, &apart, &[ClaimsAtMost(2)])),
        (
            "the only two nodes reach each other one way",
            sequence(pair, &one_way, &[ClaimsAtMost(2)]),
        ),
        (
            "B's link leads nowhere, and A is cordoned",
            sequence(
                pair,
                &[(0, 60_000, DeadEnd(B, First)), (5000, 55_000, Cordoned(A))],
                &[HeldAt(59_000, A)],
            ),
        ),
        (
            "B's link leads nowhere just as A is cordoned",
            sequence(
                pair,
                &[(0, 40_000, DeadEnd(B, First)), (0, 40_000, Cordoned(A))],
                &[HeldAt(39_000, A)],
            ),
        ),
        (
            "B's link leads nowhere, and A is drained",
            sequence(pair, &[(0, 50_000, DeadEnd(B, First)), (0, 50_000, Drained(A))], &[]),
        ),
        (
            "B is off the wire, and the pool is rebalanced",
            sequence(Shape { services: 4, rebalance: true, ..usual }, &[(0, 45_000, Deaf(B))], &[]),
        ),
        (
            "A and B cannot reach each other, with BGP",
            sequence(Shape { services: 3, ..peers }, &apart, &[]),
        ),
        (
            "a link with BGP keeps losing frames",
            sequence(Shape { bgp: true, ..Shape::default() }, &[(0, 40_000, Loss(37))], &[]),
        ),
        (
            "the router misses the announcements of a move",
            sequence(usual, &[(0, 4000, RouterDeaf), (0, 1, Move(B))], &[]),
        ),
        (
            "the router is deaf for longer than A's death is announced",
            sequence(usual, &[(0, 530_000, RouterDeaf), (0, 580_000, Crashed(A))], &[]),
        ),
        (
            "the router ignores announcements",
            sequence(usual, &[(0, 60_000, AnnouncementsIgnored), (100, 50_000, Crashed(A))], &[]),
        ),
        (
            "an agent with BGP restarts with connections open",
            sequence(
                Shape { bgp: true, ..with(Features { sessions: true, ..drains.features }) },
                &[(0, 3000, Stopped(Agent(A)))],
                &[],
            ),
        ),
        (
            "a DHCP server that pings loses its leases",
            sequence(
                with(Features { ping_check: true, ..leases.features }),
                &[(0, 1, LeasesLost), (40_000, 1, LeasesLost)],
                &[NothingDropped(true)],
            ),
        ),
        (
            "A is cut off with connections open, returns, and gets the address back a minute later",
            sequence(drains, &returns, &[HeldAt(64_000, A), EndsOn(C)]),
        ),
        (
            "A is cut off with replicated connections open, and gets the address back",
            sequence(replicates, &returns, &[HeldAt(64_000, A), EndsOn(C)]),
        ),
        (
            "each node's second link in turn leads nowhere",
            sequence(
                two_links,
                &[A, B, C].map(|node| (8000 * node as u64, 4000, DeadEnd(node, Second))),
                &[EndsOn(A)],
            ),
        ),
        (
            "the address goes round the nodes with connections open",
            sequence(
                drains,
                &[(0, 1, Move(B)), (3000, 1, Move(C)), (6000, 1, Move(A))],
                &[EndsOn(A)],
            ),
        ),
        (
            "A dies with replicated connections open",
            sequence(replicates, &[(0, 25_000, Crashed(A))], &[EndsOn(B)]),
        ),
        (
            "B gets replicated connections in a planned move, and dies",
            sequence(replicates, &[(0, 1, Move(B)), (6000, 25_000, Crashed(B))], &[]),
        ),
        (
            "a pod starts on B, whose agent then restarts with no API",
            sequence(
                selects,
                &[
                    (0, 12_000, NewPod(B)),
                    (4000, 5000, NoApi(Agent(B))),
                    (4000, 1000, Stopped(Agent(B))),
                ],
                &[],
            ),
        ),
        (
            "an agent restarts before its disk has a newly selected pod",
            sequence(
                selects,
                &[
                    (0, 3000, DiskFails(A)),
                    (10, 3000, Relabelled(A)),
                    (1000, 100, Stopped(Agent(A))),
                ],
                &[],
            ),
        ),
        (
            "the egress entry goes and comes back",
            sequence(selects, &[(0, 5000, EntryRemoved)], &[]),
        ),
        (
            "the router's BGP daemon is down",
            sequence(peers, &[(0, 25_000, BgpDown)], &[ReadyAt(24_000, false)]),
        ),
        (
            "A's hold timer runs out",
            sequence(peers, &[(0, 30_000, SessionSilent(A))], &[ReadyAt(29_000, true)]),
        ),
        (
            "the DHCP server is down for longer than a lease, and A dies",
            sequence(leases, &[(0, 40_000, DhcpDown), (5000, 9000, Crashed(A))], &[EndsOn(B)]),
        ),
        (
            "a DHCP server that does not ping loses its leases",
            sequence(leases, &[(0, 1, LeasesLost)], &[NothingDropped(true)]),
        ),
        (
            "the UPnP router restarts",
            sequence(forwards, &[(0, 5000, UpnpDown), (1, 1, MappingsLost)], &[]),
        ),
        (
            "a Service with a forwarded port is deleted",
            sequence(forwards, &[(0, 3000, ServiceDeleted(0))], &[]),
        ),
    ]
}
