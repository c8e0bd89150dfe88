//! The agent of n1, alone on its link, with a kernel that does as it is told.

use holdfast_cluster::call::{Kind, Verb};
use holdfast_crds::pool::Attach;
use serde_json::{Value, from_value, json};

use self::Step::*;
use super::*;
use crate::control_plane::locks::MemoryLocks;
use crate::dataplane::Command;
use crate::model::fixture::{network, spec};
use crate::model::network::{Found, LOOPBACK, Placement};

#[derive(Clone, Debug)]
enum Step {
    /// The disk has the plan with these fields, and a heartbeat of this age in seconds, if any.
    Recall(Value, Option<u64>),
    /// The watch lists the assignment with this version and these fields, or none.
    List(Option<(u32, Value)>),
    Apply(u32, Value),
    Delete(u32),
    /// The watch shows this node's VipNode.
    Stored(Value),
    Servers(&'static str),
    Wait(u64),
}

struct Machine {
    agent: Agent,
    now: Time,
    /// The commands that have changed the kernel or the disk, in short.
    log: Vec<&'static str>,
    has_address: bool,
    vip_node: Value,
}

fn assignment(version: u32, fields: Value) -> VipAssignment {
    let mut assignment = VipAssignment::new("192.0.2.64", spec(fields));
    assignment.metadata.resource_version = Some(version.to_string());
    assignment
}

impl Machine {
    fn after(has_address: bool, steps: &[Step]) -> Self {
        let mut network = network();
        let address = spec(json!({})).address;
        let placement = Placement { address, link: LOOPBACK, attach: Attach::Loopback };
        network.found.extend(
            has_address.then_some((address, Found { placement, remaining: ADDRESS_LIFETIME })),
        );
        let calendar = Calendar(Default::default());
        let agent = Agent::new(
            "n1",
            network,
            Box::new(MemoryLocks::default()),
            calendar,
            Safeguards::ALL,
            0,
        );
        let mut machine =
            Self { agent, now: Time::ZERO, log: Vec::new(), has_address, vip_node: Value::Null };
        for step in steps {
            machine.take(step.clone());
            machine.work();
        }
        machine
    }

    fn take(&mut self, step: Step) {
        let input = match step {
            Recall(fields, age) => {
                let heartbeat = age.map(|age| {
                    (Heartbeat { reserved_for: Duration::ZERO }, Duration::from_secs(age))
                });
                let memory = Memory { plans: vec![spec(fields)], ..Memory::default() };
                return self.agent.recall(self.now, Recalled { memory, heartbeat });
            }
            Wait(millis) => {
                for _ in 0..millis / 10 {
                    self.now += Duration::from_millis(10);
                    self.work();
                }
                return;
            }
            List(listed) => {
                let listed = listed.map(|(version, fields)| assignment(version, fields));
                ApiInput::Assignments(Change::Listed(Vec::from_iter(listed)))
            }
            Apply(version, fields) => {
                ApiInput::Assignments(Change::Applied(assignment(version, fields)))
            }
            Delete(version) => {
                ApiInput::Assignments(Change::Deleted(assignment(version, json!({}))))
            }
            Stored(spec) => {
                ApiInput::VipNodes(Change::Applied(VipNode::new("n1", from_value(spec).unwrap())))
            }
            Servers(server) => ApiInput::Servers(vec![server.parse().unwrap()]),
        };
        self.agent.observe(self.now, input);
    }

    fn work(&mut self) {
        loop {
            while let Some(output) = self.agent.poll(self.now) {
                if let Output::Kernel(command) = output {
                    self.execute(command);
                }
            }
            match self.agent.poll_request(self.now) {
                Some(Request::Save(save)) => {
                    self.log.extend(save.memory.map(|_| "save"));
                    self.agent.observe(self.now, ApiInput::Saved(Ok(())));
                }
                Some(Request::Call(_, Call { target, verb: Verb::Patch(patch) }))
                    if target.kind == Kind::Report =>
                {
                    self.vip_node = patch["spec"].clone();
                }
                Some(Request::Call(..)) => {}
                None if self.agent.node.is_due(self.now) => {
                    self.agent.node.handle_timeout(self.now, self.now)
                }
                None => return,
            }
        }
    }

    fn execute(&mut self, command: Command) {
        match command {
            Command::Add(placement, _) => {
                self.log.extend((!std::mem::replace(&mut self.has_address, true)).then_some("add"));
                self.agent.handle(self.now, Input::Added(placement, Ok(())));
            }
            Command::Remove(placement) => {
                self.has_address = false;
                self.log.push("remove");
                self.agent.handle(self.now, Input::Removed(placement, true));
            }
            Command::SetFilter(_, filter) => {
                self.log.push(if filter.is_some() { "filter" } else { "unfilter" })
            }
            Command::SetConnectionRules(_, rules) => {
                self.log.push(if rules.is_some() { "drain" } else { "undrain" })
            }
            Command::TakeOverRules => self.log.push("rules"),
            _ => {}
        }
    }
}

#[test]
fn the_kernel_and_the_disk_follow_the_plans_in_a_safe_order() {
    let ours = || json!({});
    let routed = || json!({"settings": {"bgp": {}}});
    let theirs = json!({"holder": "n2", "standbys": ["n1"], "term": 2});
    let draining = json!({"holder": "n2", "previous": ["n1"], "term": 2, "draining": [{"node": "n1", "id": 2, "until": ""}]});
    let held = [List(Some((5, ours()))), Wait(1000)];
    let then = |steps: &[Step]| [&held[..], steps, &[Wait(200)]].concat();
    // The columns are whether the kernel has the address from the last agent, the steps, and what
    // the kernel and the disk are told.
    let cases: &[(&str, bool, Vec<Step>, &str)] = &[
        ("nothing is touched before the plans are known", false, vec![Wait(5000)], ""),
        ("the filter comes before the address", false, then(&[]), "filter rules save add"),
        (
            "the same plan again changes nothing",
            false,
            then(&[Apply(6, ours())]),
            "filter rules save add",
        ),
        (
            "an older version is ignored",
            false,
            then(&[Apply(4, theirs.clone()), Delete(4)]),
            "filter rules save add",
        ),
        (
            "a list is never too old",
            false,
            then(&[List(Some((1, theirs)))]),
            "filter rules save add filter remove save",
        ),
        (
            "a drain is set up before the address goes",
            false,
            then(&[Apply(6, draining)]),
            "filter rules save add filter drain remove save",
        ),
        (
            "the filter outlives a freed address",
            false,
            then(&[Apply(6, json!({"freed": true}))]),
            "filter rules save add remove unfilter save",
        ),
        (
            "an address outlives its assignment",
            false,
            then(&[Delete(6)]),
            "filter rules save add save",
        ),
        (
            "an API server's own address is given up",
            false,
            then(&[Servers("192.0.2.64:6443")]),
            "filter rules save add remove save",
        ),
        ("an adopted address stays", true, then(&[]), "filter filter rules save"),
        ("unless it has no plan", true, vec![List(None)], "filter rules remove unfilter"),
        (
            "a restart carries a route on",
            false,
            vec![Recall(routed(), Some(1)), Wait(1000)],
            "filter rules add save",
        ),
        (
            "a long stop does not",
            false,
            vec![Recall(routed(), Some(600)), Wait(1000)],
            "filter rules save",
        ),
        (
            "nor does a reboot lead to a claim",
            false,
            vec![Recall(ours(), None), Wait(5000)],
            "filter rules save",
        ),
        (
            "until the API confirms the plan",
            false,
            [&[Recall(ours(), None)], &held[..]].concat(),
            "filter rules save add",
        ),
    ];
    for (name, has_address, steps, expected) in cases {
        assert_eq!(Machine::after(*has_address, steps).log.join(" "), *expected, "{name}");
    }
}

#[test]
fn what_the_last_agent_reported_stands_until_this_one_knows_better() {
    let replicates = json!({"settings": {"connections": {"replicate": true}}});
    let key = json!({"replication": {"publicKey": "k", "port": 1}});
    for (plans, stored, is_kept) in [
        (vec![], key.clone(), true),
        (vec![List(Some((1, replicates)))], key.clone(), true),
        (vec![List(None)], key, false),
        (vec![List(None)], json!({"serviceProxy": "KubeProxy"}), true),
        (vec![List(None)], json!({"egress": [{"address": "192.0.2.50", "pods": 3}]}), true),
        (vec![List(None)], json!({"silentNodes": ["n2"]}), false),
    ] {
        let field = stored.as_object().unwrap().keys().next().unwrap().clone();
        let patch = Machine::after(false, &[plans, vec![Stored(stored)]].concat()).vip_node;
        assert_eq!(patch["links"][0]["name"], "eth0");
        assert_eq!(patch.get(&field), (!is_kept).then_some(&Value::Null), "{field}");
    }
}
