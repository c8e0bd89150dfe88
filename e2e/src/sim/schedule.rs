//! A cluster's shape and its faults are data, which can be shrunk, printed and replayed.

use serde::{Deserialize, Serialize};

/// This delay, in milliseconds, is a little under half of the round trip that the default `timeout`
/// allows for, because clocks drift.
pub const LONGEST_DELAY: u8 = 48;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub seed: u64,
    pub nodes: usize,
    pub services: usize,
    pub ipv6: bool,
    pub router: bool,
    /// The switch answers broadcast ARP and NDP from its cache.
    pub suppression: bool,
    pub control_plane: bool,
    /// There is an egress address, and Cilium with a policy that follows it.
    #[serde(default)]
    pub egress: bool,
    /// This many nodes, counted from the last, have a static pod and no agent.
    pub static_pods: usize,
    /// Every agent has a static pod beside it.
    #[serde(default)]
    pub pods_beside: bool,
    /// The pool announces by BGP.
    #[serde(default)]
    pub bgp: bool,
    /// Each Service has an address of each family.
    #[serde(default)]
    pub dual_stack: bool,
    #[serde(default)]
    pub rebalance: bool,
    /// The Services have `externalTrafficPolicy: Local`.
    #[serde(default)]
    pub local: bool,
    /// Agents treat every takeover as a large one.
    #[serde(default)]
    pub in_bulk: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub features: Features,
}

/// Each of these switches a model on, which costs nothing in the schedules that lack it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Features {
    /// A client behind the router tries every Service's address each second.
    #[serde(skip_serializing_if = "is_default")]
    pub probes: bool,
    /// Each node has pods, and an egress entry selects some of them.
    #[serde(skip_serializing_if = "is_default")]
    pub selectors: bool,
    /// Clients keep TCP connections and UDP flows to the first address. Each agent has its tracker,
    /// and knows the Services' pods.
    #[serde(skip_serializing_if = "is_default")]
    pub connections: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub replicate: bool,
    /// The pool has `spread`. The shape must have `local` too.
    #[serde(skip_serializing_if = "is_default")]
    pub spread: bool,
    /// The BGP sessions are real, and can fail. The shape must have `bgp` too.
    #[serde(skip_serializing_if = "is_default")]
    pub sessions: bool,
    /// The Services lease their addresses.
    #[serde(skip_serializing_if = "is_default")]
    pub dhcp: bool,
    /// The DHCP server pings an address before it offers it, as dnsmasq does.
    #[serde(skip_serializing_if = "is_default")]
    pub ping_check: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub upnp: bool,
    /// Each node has a second link, whose pool has every second Service.
    #[serde(skip_serializing_if = "is_default")]
    pub two_links: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A link is a switch with its router, and every node has a port on it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lan {
    First,
    Second,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            seed: 0,
            nodes: 3,
            services: 1,
            ipv6: false,
            router: true,
            suppression: false,
            control_plane: false,
            egress: false,
            static_pods: 0,
            pods_beside: false,
            bgp: false,
            dual_stack: false,
            rebalance: false,
            local: false,
            in_bulk: false,
            features: Features::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Who {
    Agent(usize),
    /// The replica that leads at the start is 0.
    Operator(usize),
}

/// In a schedule, node 0 is the first address's holder at the start, and its standbys follow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Cut(usize),
    Deaf(usize),
    Mute(usize),
    OneWay(usize, usize),
    NoCarrier(usize),
    SwitchOff,
    /// This share of frames is lost, in percent.
    Loss(u8),
    /// A frame takes up to this many milliseconds. The default timers allow for
    /// [`LONGEST_DELAY`].
    SlowWire(u8),
    EchoDropped(usize),
    ApiDown,
    NoApi(Who),
    /// Its writes land only when the fault ends, though they may have timed out.
    SlowWrites(Who),
    /// Its writes to Nodes alone land only when the fault ends.
    SlowNodeWrites(Who),
    LateWatch(Who),
    /// Its watches on assignments alone are late.
    LatePlans(Who),
    Stopped(Who),
    Frozen(Who),
    /// The whole machine stands still. With `true`, so does its clock.
    Paused(usize, bool),
    Crashed(usize),
    ApiServerUnready(usize),
    /// The node's Cilium sees no change to its Node until the end, and then only the result.
    CiliumStalled(usize),
    /// The first address is asked to move to this node.
    Move(usize),
    Drained(usize),
    NodeDeleted(usize),
    /// At the end another Service is created, which may ask for the same address.
    ServiceDeleted(usize),
    AssignmentDeleted,
    /// Someone takes the first address out of the kernel.
    AddressRemoved,
    LabelRemoved,
    /// Another host takes the first address, announces it, and answers for it after this many
    /// milliseconds.
    Duplicate(u16),
    /// A new Service is offered an address for which another host answers after this many
    /// milliseconds.
    Occupied(u16),
    /// The node's kernel adds no address.
    AddFails(usize),
    RemoveFails(usize),
    /// The node's state directory takes no writes, so its saved plan grows stale.
    DiskFails(usize),
    /// The API answers the agent's calls with 429. Its watches go on.
    Throttled(usize),
    /// Admission refuses the agents' Leases.
    LeasesRefused,
    /// Admission refuses every change that Holdfast makes to a Node.
    NodeWritesRefused,
    /// Every write takes this many milliseconds, and is cancelled if its caller gives up.
    SlowApi(u16),
    NotReady(usize),
    /// The node has no endpoint of any Service.
    PodsGone(usize),
    ProxyDown(usize),
    /// The switch drops Holdfast's notices.
    NoticesDropped,
    /// At the end, etcd is restored from a snapshot of the start.
    Restore,
    /// The two nodes lose each other's frames on this link, and both reach the rest.
    Apart(usize, usize, Lan),
    /// The node's port has carrier and leads nowhere, as in a wrong VLAN.
    DeadEnd(usize, Lan),
    /// The node has no carrier on this link alone.
    Unplugged(usize, Lan),
    Cordoned(usize),
    /// The router hears no frame.
    RouterDeaf,
    /// The router learns nothing from gratuitous ARP or unsolicited advertisements.
    AnnouncementsIgnored,
    /// A selected pod starts on the node, and is deleted at the end.
    NewPod(usize),
    /// A running pod of the node gets the label that selects it.
    Relabelled(usize),
    /// The pool has no egress entry.
    EntryRemoved,
    /// The router's BGP daemon is down.
    BgpDown,
    SessionRefused(usize),
    /// The router closes the node's session once.
    SessionReset(usize),
    /// The node's BGP packets are lost, so the hold timers run out.
    SessionSilent(usize),
    DhcpDown,
    /// The DHCP server restarts with an empty lease file.
    LeasesLost,
    UpnpDown,
    /// The router restarts, and has no mappings.
    MappingsLost,
}

/// The times are in milliseconds, from when the cluster has first come to rest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub at: u64,
    pub lasts: u64,
    pub fault: Fault,
}

/// A schedule must show this beside the promises.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Expect {
    /// No other node ever adds an address.
    ClaimsOnlyBy(Vec<usize>),
    /// No assignment gets another holder.
    PlanStands,
    /// No kernel loses an address, the first one aside if `false`.
    NothingDropped(bool),
    /// At this time exactly one node that is on the wire has the first address.
    ServedAt(u64),
    /// At this time this node has it, and no other.
    HeldAt(u64, usize),
    EndsOn(usize),
    /// The kernels gain addresses no more often than this.
    ClaimsAtMost(usize),
    /// At this time the first address's assignment is Ready, or is not.
    ReadyAt(u64, bool),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub shape: Shape,
    pub steps: Vec<Step>,
    pub expect: Vec<Expect>,
}

impl Fault {
    /// Puts processes in the place of roles. `cast` has the nodes, and then the operators.
    pub(super) fn cast(self, cast: &[usize]) -> Self {
        use Fault::*;
        let nodes = cast.len() - super::OPERATORS;
        let who = |who| match who {
            Who::Agent(role) => Who::Agent(cast[role]),
            Who::Operator(role) => Who::Operator(cast[nodes + role] - nodes),
        };
        let mut fault = self;
        match &mut fault {
            Cut(node)
            | Deaf(node)
            | Mute(node)
            | NoCarrier(node)
            | EchoDropped(node)
            | Paused(node, _)
            | Crashed(node)
            | ApiServerUnready(node)
            | CiliumStalled(node)
            | Move(node)
            | Drained(node)
            | AddFails(node)
            | RemoveFails(node)
            | DiskFails(node)
            | Throttled(node)
            | NotReady(node)
            | PodsGone(node)
            | ProxyDown(node)
            | DeadEnd(node, _)
            | Unplugged(node, _)
            | Cordoned(node)
            | NewPod(node)
            | Relabelled(node)
            | SessionRefused(node)
            | SessionReset(node)
            | SessionSilent(node)
            | NodeDeleted(node) => *node = cast[*node],
            OneWay(from, to) | Apart(from, to, _) => {
                *from = cast[*from];
                *to = cast[*to];
            }
            NoApi(role) | SlowWrites(role) | SlowNodeWrites(role) | LateWatch(role)
            | LatePlans(role) | Stopped(role) | Frozen(role) => *role = who(*role),
            SwitchOff | Loss(_) | SlowWire(_) | ApiDown | ServiceDeleted(_) | AssignmentDeleted
            | AddressRemoved | LabelRemoved | Duplicate(_) | Occupied(_) | LeasesRefused
            | NodeWritesRefused | SlowApi(_) | NoticesDropped | Restore | RouterDeaf
            | AnnouncementsIgnored | EntryRemoved | BgpDown | DhcpDown | LeasesLost | UpnpDown
            | MappingsLost => {}
        }
        fault
    }
}

impl Schedule {
    pub(super) fn smaller(&self) -> Vec<Self> {
        let edited = |edit: &dyn Fn(&mut Self)| {
            let mut smaller = self.clone();
            edit(&mut smaller);
            smaller
        };
        let places = || 0..self.steps.len();
        let mut all: Vec<_> = places()
            .map(|place| {
                edited(&|schedule| {
                    schedule.steps.remove(place);
                })
            })
            .collect();
        all.push(edited(&|schedule| schedule.shape.services = schedule.shape.services.min(1)));
        all.push(edited(&|schedule| schedule.shape.suppression = false));
        all.push(edited(&|schedule| schedule.shape.egress = false));
        all.push(edited(&|schedule| schedule.shape.router = true));
        all.push(edited(&|schedule| schedule.shape.ipv6 = false));
        all.push(edited(&|schedule| schedule.shape.dual_stack = false));
        all.push(edited(&|schedule| schedule.shape.rebalance = false));
        all.push(edited(&|schedule| schedule.shape.local = false));
        all.push(edited(&|schedule| schedule.shape.in_bulk = false));
        all.push(edited(&|schedule| schedule.shape.features.replicate = false));
        all.push(edited(&|schedule| schedule.shape.features.ping_check = false));
        all.extend(places().map(|place| {
            edited(&|schedule| {
                schedule.steps[place].lasts = schedule.steps[place].lasts.div_ceil(2)
            })
        }));
        all.retain(|smaller| smaller != self);
        all
    }
}

impl std::fmt::Display for Schedule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| std::fmt::Error)?)
    }
}
