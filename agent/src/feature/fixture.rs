//! The node n1 with one feature, for unit tests.

use holdfast_cluster::change::Change;
use holdfast_cluster::safeguard::Safeguards;
use holdfast_crds::{Address, VipAssignment, VipNodeSpec};
use serde_json::{Value, json};

use super::{Event, Feature, Need, View};
use crate::dataplane::Dataplane;
use crate::io::Input;
use crate::model::action::AddressReport;
use crate::model::env::Env;
use crate::model::fixture::{network, spec};
use crate::model::plan::{Confirmation, Plan};
use crate::model::settings::HostSettings;
use crate::ownership::Ownership;
use crate::plans::Plans;

pub struct Bench<F> {
    pub feature: F,
    pub env: Env,
    pub settings: HostSettings,
    plans: Plans,
    ownership: Ownership,
    dataplane: Dataplane,
}

/// The address of [`spec`].
pub fn address() -> Address {
    spec(json!({})).address
}

impl<F: Feature> Bench<F> {
    pub fn new(feature: F, node: &str) -> Self {
        let env = Env { network: network(), ..Env::default() };
        let ownership = Ownership::new(Safeguards::ALL, 0);
        Self {
            feature,
            env,
            settings: HostSettings::default(),
            plans: Plans::new(node),
            ownership,
            dataplane: Dataplane::default(),
        }
    }

    fn with<T>(&mut self, call: impl FnOnce(&mut F, &View) -> T) -> T {
        let Self { feature, env, settings, plans, ownership, dataplane } = self;
        call(feature, &View { plans, env, ownership, dataplane, settings })
    }

    /// Gives the address a plan with these fields, or with `null` none, and says whether this node
    /// has it.
    pub fn plan(&mut self, fields: &Value, holding: bool) -> Vec<Need> {
        let assignments =
            fields.is_object().then(|| VipAssignment::new(&address().name(), spec(fields.clone())));
        self.plans.observe(Change::Listed(Vec::from_iter(assignments)));
        self.ownership.forget(address());
        if holding {
            self.ownership.set_plan(Plan::of(&spec(json!({"settings": {"bgp": {}}})), "n1"));
            self.ownership.confirm(address(), Confirmation::Served);
            self.ownership.added(address(), Ok(()));
        }
        self.tell(Event::Address(address()))
    }

    pub fn tell(&mut self, event: Event) -> Vec<Need> {
        let mut needs = Vec::new();
        self.with(|feature, view| feature.on_change(event, view, &mut needs));
        needs
    }

    pub fn input(&mut self, input: Input) -> Vec<Need> {
        self.tell(Event::Input(&input))
    }

    pub fn poll(&mut self) -> Vec<Need> {
        let mut needs = Vec::new();
        self.with(|feature, view| feature.poll(view, &mut needs));
        needs
    }

    pub fn report(&mut self) -> VipNodeSpec {
        let mut report = VipNodeSpec::default();
        self.with(|feature, view| feature.report(view, None, &mut report));
        report
    }

    pub fn report_address(&mut self) -> AddressReport {
        let mut report = AddressReport::default();
        self.with(|feature, view| feature.report_address(address(), view, &mut report));
        report
    }
}
