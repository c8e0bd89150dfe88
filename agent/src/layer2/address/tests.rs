//! One address on the node n1, with the nodes n2 and n3 and another host on its link.

use std::net::IpAddr;

use holdfast_crds::Mac;
use serde_json::{Value, json};

use self::Step::*;
use super::*;
use crate::layer2::Layer2;
use crate::layer2::fixture::{FOREIGN_HOST, LINK, PEER_NODE};
use crate::model::action::Outbox;
use crate::model::env::Env;
use crate::model::fixture::{link, network, spec};
use crate::model::frame::{Body, Frame, Priority};

const VIP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 64));
const THIRD_NODE: Mac = Mac([2, 0, 0, 0, 0, 3]);

#[derive(Clone, Debug)]
enum Step {
    /// The API gives a plan with these fields.
    Planned(Value),
    Deleted,
    Hear(Mac, Notice),
    /// From now on this host answers ARP and pings for the address, or none does.
    Answers(Option<Mac>),
    Wait(u64),
    Carrier(bool),
    KernelRefuses,
    KernelLoses,
    /// Another program puts the address on this node, or removes it.
    Foreign(bool),
}

struct Node {
    layer2: Layer2,
    env: Env,
    out: Outbox,
    answers: Option<Mac>,
    kernel_refuses: bool,
    /// What the kernel has been asked: `+` for each claim, and `-` for each release. `!` is the
    /// notice to all that another program has the address here.
    kernel: String,
}

impl Node {
    fn hear(&mut self, from: Mac, body: Body) {
        self.layer2.handle_frame(
            LINK,
            Frame { from, to: link(1).mac, body },
            |_| false,
            &self.env,
            &mut self.out,
        );
    }

    fn carry_out(&mut self) {
        while let Some(action) = self.out.pop_front() {
            match (action, self.answers) {
                (Action::Add(placement), _) => {
                    self.kernel.push('+');
                    let result = if self.kernel_refuses { Err("no".into()) } else { Ok(()) };
                    self.layer2.added(placement.address, result, &self.env, &mut self.out);
                }
                (Action::Remove(_), _) => self.kernel.push('-'),
                (
                    Action::Send(
                        _,
                        Frame {
                            to: Mac::BROADCAST, body: Body::Notice(_, Notice::Leftover), ..
                        },
                    ),
                    _,
                ) => self.kernel.push('!'),
                (Action::Send(_, Frame { to, body, .. }), Some(host))
                    if to == host || to == Mac::BROADCAST =>
                {
                    match body {
                        Body::Solicit { target: VIP, asker } => {
                            self.hear(host, Body::Answer { target: VIP, asker })
                        }
                        Body::Echo { source, target } => {
                            self.hear(host, Body::EchoReply { source: target, target: source })
                        }
                        _ => {}
                    }
                }
                _ => {}
            }
        }
    }

    fn take(&mut self, step: Step) {
        let address = holdfast_crds::Address(VIP);
        match step {
            Planned(fields) => {
                self.layer2.set_plan(Plan::of(&spec(fields), "n1"), None, &self.env, &mut self.out);
                self.layer2.confirm(address, Confirmation::Unserved, &self.env, &mut self.out);
            }
            Deleted => self.layer2.drop_plan(address, &self.env, &mut self.out),
            Hear(from, notice) => self.hear(from, Body::Notice(address, notice)),
            Answers(host) => self.answers = host,
            Wait(millis) => {
                let end = self.env.now + Duration::from_millis(millis);
                while let Some(due) = self.layer2.poll_timeout().filter(|due| *due <= end) {
                    self.env.now = self.env.now.max(due);
                    self.layer2.handle_timeout(due, &self.env, &mut self.out);
                    self.carry_out();
                }
                self.env.now = end;
            }
            Carrier(carrier) => {
                let old = self.env.network.links.clone();
                self.env.network.links.get_mut(&LINK).unwrap().carrier = carrier;
                self.layer2.links_changed(&old, &self.env, &mut self.out);
            }
            Foreign(is_there) => {
                self.env.network.foreign.retain(|ip| *ip != VIP);
                self.env.network.foreign.extend(is_there.then_some(VIP));
                self.layer2.foreign_changed(address, &self.env, &mut self.out);
            }
            KernelRefuses => self.kernel_refuses = true,
            KernelLoses => self.layer2.vanished(address, &self.env, &mut self.out),
        }
        self.carry_out();
    }

    /// The state, with the reason of any problem.
    fn state(&self) -> String {
        let Some(instance) = self.layer2.instances.values().next() else { return "gone".into() };
        let state = match instance.state {
            State::Init => "Init",
            State::Backup => "Backup",
            State::Waiting => "Waiting",
            State::CheckingUplink { .. } => "CheckingUplink",
            State::Probing(_) => "Probing",
            State::Active(_) => "Active",
        };
        match &instance.standing {
            Standing::Failing(problem) | Standing::Holding { problem: Some(problem), .. } => {
                format!("{state} {}", problem.reason)
            }
            _ => state.into(),
        }
    }
}

#[test]
fn each_event_leads_to_its_state_and_changes_the_kernel_no_more_than_it_must() {
    let holder = Planned(json!({"standbys": ["n2"]}));
    let standby = |standbys: Value| Planned(json!({"holder": "n2", "standbys": standbys}));
    let moved = Planned(json!({"holder": "n2", "standbys": ["n1"], "term": 2}));
    let named = |term| Priority { term, named: true, healthy: true };
    let gone = |freed| Notice::Gone { term: 2, freed };
    let holding = &[holder.clone(), Wait(1000)][..];
    let first = &[Answers(Some(PEER_NODE)), standby(json!(["n1", "n3"])), Wait(1000)][..];
    let second = &[Answers(Some(PEER_NODE)), standby(json!(["n3", "n1"])), Wait(1000)][..];
    let heir = Planned(json!({"standbys": ["n2"], "inherited": true}));
    let waiting_heir = &[Foreign(true), heir.clone(), Wait(1000)][..];
    let leftover = &[Hear(PEER_NODE, Notice::Leftover)][..];
    type Case<'a> = (&'a str, &'a [Step], &'a [Step], &'a str, &'a str);
    let cases: &[Case] = &[
        (
            "a first claim probes for half a second",
            &[],
            &[holder.clone(), Wait(500)],
            "Probing",
            "",
        ),
        ("then it takes the address", holding, &[], "Active", "+"),
        (
            "another host has it",
            &[Answers(Some(FOREIGN_HOST))],
            &[holder.clone(), Wait(400)],
            "Waiting AddressInUse",
            "",
        ),
        (
            "that host goes",
            &[Answers(Some(FOREIGN_HOST)), holder.clone()],
            &[Wait(400), Answers(None), Wait(1500)],
            "Active",
            "+",
        ),
        ("another load balancer has it here", waiting_heir, &[], "Waiting AddressInUse", ""),
        (
            "that lets go, and the node has it at once",
            waiting_heir,
            &[
                Hear(PEER_NODE, Notice::Want(Priority { named: false, ..named(1) })),
                Foreign(false),
                Wait(1),
                Hear(PEER_NODE, Notice::NotMine),
                Wait(5),
            ],
            "Active",
            "+",
        ),
        (
            "unless it has moved to another node",
            waiting_heir,
            &[Foreign(false), Wait(1), Hear(PEER_NODE, Notice::Leftover), Wait(100)],
            "Waiting AddressInUse",
            "",
        ),
        ("it comes back on another node", &[heir.clone(), Wait(1000)], leftover, "Waiting", "+-"),
        ("or on the holder", &[heir.clone(), Wait(1000)], &[Foreign(true)], "Active", "+"),
        (
            "a standby tells the holder that it has come back",
            &[Planned(json!({"holder": "n2", "standbys": ["n1"], "inherited": true}))],
            &[Foreign(true)],
            "Waiting",
            "!",
        ),
        ("an address of Holdfast's own is kept", holding, leftover, "Active", "+"),
        ("the link has no carrier", &[Carrier(false)], holding, "Init NoCarrier", ""),
        (
            "the carrier returns",
            &[Carrier(false), holder.clone()],
            &[Carrier(true), Wait(1000)],
            "Active",
            "+",
        ),
        (
            "the kernel refuses the address",
            &[KernelRefuses],
            holding,
            "Waiting KernelRefused",
            "+-",
        ),
        (
            "a node outside the plan does nothing",
            &[],
            &[standby(json!([])), Wait(5000)],
            "Init",
            "",
        ),
        (
            "a standby leaves the holder time to claim",
            &[],
            &[standby(json!(["n1"])), Wait(1900)],
            "Waiting",
            "",
        ),
        ("but not for ever", &[], &[standby(json!(["n1"])), Wait(3000)], "Active", "+"),
        ("a standby follows the holder", first, &[Wait(5000)], "Backup", ""),
        (
            "a short silence moves nothing",
            first,
            &[Answers(None), Wait(100), Answers(Some(PEER_NODE)), Wait(1000)],
            "Backup",
            "",
        ),
        (
            "the first standby takes over within the timeout",
            first,
            &[Answers(None), Wait(250)],
            "Active",
            "+",
        ),
        ("the second waits for the first", second, &[Answers(None), Wait(300)], "Waiting", ""),
        (
            "and follows it",
            second,
            &[Answers(None), Wait(250), Hear(THIRD_NODE, Notice::Have(named(1)))],
            "Backup",
            "",
        ),
        ("or takes over in its place", second, &[Answers(None), Wait(600)], "Active", "+"),
        (
            "a standby hears that the address is freed",
            first,
            &[Hear(PEER_NODE, gone(true)), Answers(None), Wait(5000)],
            "Init",
            "",
        ),
        (
            "the holder keeps it from a standby",
            holding,
            &[Hear(PEER_NODE, Notice::Want(named(1)))],
            "Active",
            "+",
        ),
        (
            "it yields to a newer plan's holder",
            holding,
            &[Hear(PEER_NODE, Notice::Want(named(2)))],
            "Waiting",
            "+-",
        ),
        (
            "it believes no stranger",
            holding,
            &[Hear(FOREIGN_HOST, Notice::Want(named(2)))],
            "Active",
            "+",
        ),
        ("it lets go when the plan moves", holding, &[moved], "Waiting", "+-"),
        (
            "it lets go when the address is freed",
            holding,
            &[Planned(json!({"freed": true}))],
            "Init",
            "+-",
        ),
        ("it keeps it with no carrier", holding, &[Carrier(false)], "Active NoCarrier", "+"),
        (
            "it claims again what the kernel has lost",
            holding,
            &[KernelLoses, Wait(200)],
            "Active",
            "+-+",
        ),
        ("it outlives a deleted assignment", holding, &[Deleted, Wait(9000)], "Active", "+"),
        ("for ten seconds", holding, &[Deleted, Wait(10_100)], "gone", "+-"),
        (
            "unless that is restored",
            holding,
            &[Deleted, Wait(9000), holder.clone(), Wait(5000)],
            "Active",
            "+",
        ),
    ];
    for (name, setup, steps, state, kernel) in cases {
        let mut env = Env { network: network(), bulk_threshold: 32, ..Env::default() };
        env.peer_nodes.set("n2", vec![link(2)]);
        env.peer_nodes.set("n3", vec![link(3)]);
        let mut node = Node {
            layer2: Layer2::new(0),
            env,
            out: Outbox::new(),
            answers: None,
            kernel_refuses: false,
            kernel: String::new(),
        };
        for step in setup.iter().chain(*steps) {
            node.take(step.clone());
        }
        assert_eq!((node.state().as_str(), node.kernel.as_str()), (*state, *kernel), "{name}");
    }
}
