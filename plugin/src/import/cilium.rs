//! Cilium's LB-IPAM pools.
//!
//! Cilium chooses a Service's pool and the policies that announce it apart from each other, each by
//! a selector. Holdfast announces a whole pool in one way. So a pool gets the policies that select
//! all of its Services, or else is narrowed to the Services that a policy selects.

use std::collections::BTreeSet;

use holdfast_cluster::selector::{Matcher, NAMESPACE_NAME};
use holdfast_cluster::view::Service;
use holdfast_crds::{Range, VipPoolSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::cilium_policies::{self, GROUP, Policy};
use super::classes::{Scope, Served};
use super::fields::Fields;
use super::kube_vip_services::Announcers;
use super::manifests::{Manifests, without_ends};
use super::notes::{Fate, Notes};
use super::selectors::{either, implies, overlap, part};
use super::source::{self, Source};
use super::{announce, cilium_bgp};

pub const POOL: &str = "CiliumLoadBalancerIPPool";
/// Cilium's selectors see these two labels on every Service.
const NAMESPACE: &str = "io.kubernetes.service.namespace";
const NAME: &str = "io.kubernetes.service.name";

/// Cilium's pools, and the policies that announce Services.
pub struct Cilium<'a> {
    policies: Vec<Policy<'a>>,
    /// The names of the pools that were converted.
    pub pools: BTreeSet<String>,
}

/// Where a Service has an address. A policy can announce either or both.
#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    LoadBalancer,
    External,
}

impl Cilium<'_> {
    /// Returns nothing if no policy announces the Service.
    pub fn for_service(
        &self,
        source: &Source,
        service: &Service,
        field: Field,
    ) -> Option<VipPoolSpec> {
        let mut labels = source.labels();
        labels.insert(NAMESPACE.into(), source.namespace().into());
        labels.insert(NAME.into(), source.name());
        let class = service.spec.load_balancer_class.as_ref();
        let selecting = self.policies.iter().filter(|policy| {
            policy.announces(field == Field::External)
                && class.is_none_or(|class| class == policy.class())
                && Matcher::new(Some(&policy.services)).matches(&labels)
        });
        let selecting: Vec<_> = selecting.collect();
        (!selecting.is_empty()).then(|| way(source, &selecting, &Notes::default()))
    }
}

fn way(subject: &Source, policies: &[&Policy], notes: &Notes) -> VipPoolSpec {
    let adverts: Vec<_> = policies.iter().map(|policy| &policy.advert).collect();
    announce::combine(subject, &adverts, notes)
}

fn of_namespaces(selector: &LabelSelector) -> Option<LabelSelector> {
    part(selector, |key| (key == NAMESPACE).then_some(NAMESPACE_NAME))
}

fn of_labels(selector: &LabelSelector) -> Option<LabelSelector> {
    part(selector, |key| (key != NAMESPACE && key != NAME).then_some(key))
}

fn names_services(selector: &LabelSelector) -> bool {
    part(selector, |key| (key == NAME).then_some(key)).is_some()
}

fn addresses(spec: &mut Fields) -> anyhow::Result<Vec<String>> {
    // Cilium 1.16 dropped `cidrs`, and began to give out a block's ends by default.
    let is_old = !spec.peek("cidrs").is_null();
    let has_ends = spec.switch("allowFirstLastIPs")?.unwrap_or(!is_old);
    let mut blocks = spec.each("blocks")?;
    blocks.extend(spec.each("cidrs")?);
    let mut addresses = Vec::new();
    for mut block in blocks {
        let (key, text) = match (block.text("cidr")?, block.text("start")?, block.text("stop")?) {
            (Some(cidr), start, stop) => {
                for (key, _) in
                    [("start", start), ("stop", stop)].iter().filter(|end| end.1.is_some())
                {
                    block.note(key, Fate::Unnecessary, "Cilium ignores it beside a cidr");
                }
                ("cidr", cidr)
            }
            (None, Some(start), Some(stop)) => {
                ("start", format!("{}-{}", start.trim(), stop.trim()))
            }
            (None, Some(start), None) => ("start", start),
            (None, None, _) => return Err(block.error("cidr", "it is missing, and so is start")),
        };
        block.refuse_unknown(&[])?;
        let range: Range = text.parse().map_err(|error| block.error(key, error))?;
        let kept = if key == "cidr" && !has_ends { without_ends(range) } else { range };
        addresses.push(if kept == range { text.trim().into() } else { kept.to_string() });
    }
    if addresses.is_empty() {
        spec.refuse_unknown(&[])?;
        return Err(spec.error("blocks", "the pool has none"));
    }
    Ok(addresses)
}

/// The most policies that announce alike, and whose Services one pool can select.
fn largest_group<'a, 'b>(policies: &[&'a Policy<'b>]) -> Vec<&'a Policy<'b>> {
    let usable = || policies.iter().copied().filter(|policy| !names_services(&policy.services));
    let mut largest = Vec::new();
    for first in usable() {
        // A pool has one list for namespaces and one for labels, so only one of them can vary.
        for same in [of_namespaces, of_labels] {
            let group = usable().filter(|policy| {
                policy.advert.way == first.advert.way
                    && same(&policy.services) == same(&first.services)
            });
            let group: Vec<_> = group.collect();
            if group.len() > largest.len() {
                largest = group;
            }
        }
    }
    largest
}

/// Returns how the pool is announced, and the policies to whose Services it must be narrowed.
fn announcement<'a, 'b>(
    source: &Source,
    services: &LabelSelector,
    policies: &[&'a Policy<'b>],
    notes: &Notes,
) -> (VipPoolSpec, Vec<&'a Policy<'b>>) {
    let (mut chosen, partial): (Vec<_>, Vec<_>) =
        policies.iter().partition(|policy| implies(services, &policy.services));
    let mut narrowing = Vec::new();
    if chosen.is_empty() {
        narrowing = largest_group(&partial);
        chosen.clone_from(&narrowing);
    }
    let announced = way(source, &chosen, notes);
    for policy in partial {
        let is_covered = if narrowing.is_empty() {
            let scratch = Notes::default();
            way(source, &[&chosen[..], &[policy]].concat(), &scratch) == announced
                && !scratch.has_lost()
        } else {
            chosen.iter().any(|other| {
                other.advert.way == policy.advert.way && implies(&policy.services, &other.services)
            })
        };
        if !is_covered {
            let why = format!(
                "it selects only some Services of pool {}, which is announced in one way: those in the input keep their way, and new ones need a pool of their own",
                source.name()
            );
            notes.add(Fate::Unsupported, policy.advert.source, why);
        }
    }
    if !narrowing.is_empty() {
        notes.add(Fate::Changed, source, "it admits only the Services that a policy announces, where Cilium gave the others an address that nothing announced");
    }
    (announced, narrowing)
}

fn pool(
    source: &Source,
    cilium: &Cilium,
    kube_vip: &Announcers,
    notes: &Notes,
    manifests: &mut Manifests,
) -> anyhow::Result<()> {
    let mut spec = Fields::spec(source, notes)?;
    let services = spec.selector_in("serviceSelector")?.unwrap_or_default();
    let is_disabled = spec.is_on("disabled")?;
    let addresses = addresses(&mut spec)?;
    spec.refuse_unknown(&[])?;
    if is_disabled {
        let why = "the pool has autoAssign: false, so a Service that asks for one of its addresses still gets it";
        spec.note("disabled", Fate::Changed, why);
    }
    let is_by_name = names_services(&services);
    if is_by_name {
        let why = format!(
            "a pool cannot select a Service by name, so it has autoAssign: false. A Service keeps the address that it has, and a new one needs holdfast.dev/pool: {}",
            source.name()
        );
        spec.note("serviceSelector", Fate::ToDo, why);
    }
    let policies = cilium
        .policies
        .iter()
        .filter(|policy| policy.announces(false) && overlap(&services, &policy.services));
    let policies: Vec<_> = policies.collect();
    // Cilium can be the allocator for kube-vip.
    let (announced, narrowing) = if policies.is_empty() && !kube_vip.is_empty() {
        notes.add(
            Fate::Changed,
            source,
            "no policy of Cilium's is for it, so it is announced as kube-vip announces Services",
        );
        (kube_vip.for_pool(None, None), Vec::new())
    } else {
        announcement(source, &services, &policies, notes)
    };
    let any = |part: fn(&LabelSelector) -> Option<LabelSelector>| {
        either(narrowing.iter().map(|policy| Vec::from_iter(part(&policy.services))))
    };
    let pool = VipPoolSpec {
        addresses,
        auto_assign: (is_disabled || is_by_name).then_some(false),
        namespace_selector: of_namespaces(&services),
        namespace_selectors: any(of_namespaces),
        service_selector: of_labels(&services),
        service_selectors: any(of_labels),
        share_across_namespaces: Some(true),
        ..announced.clone()
    };
    manifests.add_pool(source, source.name(), pool, notes)?;
    manifests.ways.insert(source.name(), announced);
    Ok(())
}

pub fn convert<'a>(
    sources: &'a [Source],
    notes: &'a Notes,
    kube_vip: &Announcers,
    served: &mut Served<'a>,
    manifests: &mut Manifests,
) -> Cilium<'a> {
    let config = cilium_policies::Config::read(sources, notes);
    let mut policies = cilium_policies::read(sources, &config, notes);
    policies.extend(cilium_bgp::convert(sources, &config, notes, manifests));
    let mut cilium = Cilium { policies, pools: BTreeSet::new() };
    for source in source::all(sources, GROUP, POOL) {
        served.add(source, Scope { class: None, classless: config.serves_classless });
        let converted = notes.attempt(source, || pool(source, &cilium, kube_vip, notes, manifests));
        manifests.lacks_pools |= converted.is_none();
        cilium.pools.extend(converted.map(|()| source.name()));
    }
    cilium
}
