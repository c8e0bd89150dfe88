//! Cilium's L2 announcement policies, and the settings of its agent that they depend on.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::announce::{Advert, Way};
use super::fields::Fields;
use super::notes::{Fate, Notes};
use super::selectors::of_nodes;
use super::source::{self, Source};

pub const GROUP: &str = "cilium.io";
pub const L2_POLICY: &str = "CiliumL2AnnouncementPolicy";
pub const L2_SWITCH: &str = "enable-l2-announcements";
pub const BGP_SWITCH: &str = "enable-bgp-control-plane";
pub const DEFAULT_ALLOCATOR: &str = "default-lb-service-ipam";

/// What `cilium-config` says. Without it, Cilium is taken to do what its objects ask for.
pub struct Config {
    announces_on_link: bool,
    pub speaks_bgp: bool,
    pub serves_classless: bool,
}

impl Config {
    pub fn read(sources: &[Source], notes: &Notes) -> Self {
        let maps = source::all(sources, "", "ConfigMap");
        let maps: Vec<_> =
            maps.filter(|map| map.name() == holdfast_cluster::cilium::CONFIG_MAP).collect();
        let is_or_unknown = |key: &str, expected: &str| {
            let mut values = Vec::new();
            for map in &maps {
                if let Some(value) = map.data().remove(key) {
                    notes.converted(map, "");
                    values.push(value);
                }
            }
            values.is_empty() || values.iter().any(|value| value == expected)
        };
        Self {
            announces_on_link: is_or_unknown(L2_SWITCH, "true"),
            speaks_bgp: is_or_unknown(BGP_SWITCH, "true"),
            serves_classless: is_or_unknown(DEFAULT_ALLOCATOR, "lbipam"),
        }
    }
}

pub fn switched_off(feature: &str) -> String {
    format!(
        "it is not converted, because {feature}.enabled is off in Cilium's settings: leave those out of the input to convert it"
    )
}

/// An L2 announcement policy, or a BGP advertisement of Services.
pub struct Policy<'a> {
    pub advert: Advert<'a>,
    pub services: LabelSelector,
    pub load_balancer_ips: bool,
    pub external_ips: bool,
}

impl Policy<'_> {
    pub fn announces(&self, is_external: bool) -> bool {
        if is_external { self.external_ips } else { self.load_balancer_ips }
    }

    /// The policy is for Services with this class, and those with none.
    pub fn class(&self) -> &'static str {
        match self.advert.way {
            Way::Layer2 { .. } => "io.cilium/l2-announcer",
            Way::Bgp(_) => "io.cilium/bgp-control-plane",
        }
    }
}

/// The nodes that an object's `nodeSelector` matches.
pub fn nodes(spec: &mut Fields) -> anyhow::Result<Vec<LabelSelector>> {
    Ok(of_nodes(&spec.selector_in("nodeSelector")?.unwrap_or_default()))
}

/// The one link that a regular expression is written for. People leave the anchors off a whole
/// name, such as `eth0`, but `^eth` and `enp` are the beginnings of names.
fn only_link(pattern: &str) -> Option<String> {
    let name = pattern.trim_start_matches('^').trim_end_matches('$').replace(r"\.", ".");
    let is_plain =
        name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
    let is_whole = if pattern.starts_with('^') {
        pattern.ends_with('$')
    } else {
        name.ends_with(|letter: char| letter.is_ascii_digit())
    };
    (is_plain && is_whole && !name.ends_with('.')).then_some(name)
}

fn interface(spec: &mut Fields) -> anyhow::Result<Option<String>> {
    let patterns = spec.texts("interfaces")?;
    if let [pattern] = &patterns[..]
        && let Some(name) = only_link(pattern)
    {
        if !pattern.starts_with('^') {
            let why = format!(
                "it is taken for the link {name}, and not for longer names that it matches"
            );
            spec.note("interfaces", Fate::Changed, why);
        }
        return spec.link("interfaces", Some(name));
    }
    if !patterns.is_empty() {
        spec.note("interfaces", Fate::Changed, "an address is announced on the one link whose subnet has it, or else on that of the default route: set the pool's interface if that is wrong");
    }
    Ok(None)
}

fn policy<'a>(source: &'a Source, notes: &Notes) -> anyhow::Result<Policy<'a>> {
    let mut spec = Fields::spec(source, notes)?;
    let way = Way::Layer2 {
        nodes: nodes(&mut spec)?,
        interface: interface(&mut spec)?,
        preferred: Vec::new(),
    };
    let policy = Policy {
        advert: Advert { source, way },
        services: spec.selector_in("serviceSelector")?.unwrap_or_default(),
        load_balancer_ips: spec.is_on("loadBalancerIPs")?,
        external_ips: spec.is_on("externalIPs")?,
    };
    spec.refuse_unknown(&[])?;
    if policy.external_ips {
        spec.note("externalIPs", Fate::Changed, "Holdfast serves the externalIPs of a LoadBalancer Service if a pool lists them: those of the Services in the input are listed");
    } else if !policy.load_balancer_ips {
        let why = "it announces nothing, because loadBalancerIPs and externalIPs are both off";
        notes.add(Fate::Unnecessary, source, why);
    }
    Ok(policy)
}

pub fn read<'a>(sources: &'a [Source], config: &Config, notes: &Notes) -> Vec<Policy<'a>> {
    let mut policies = Vec::new();
    for source in source::all(sources, GROUP, L2_POLICY) {
        if config.announces_on_link {
            policies.extend(notes.attempt(source, || policy(source, notes)));
        } else {
            notes.add(Fate::ToDo, source, switched_off("l2announcements"));
        }
    }
    policies
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_expression_for_one_link_gives_a_name() {
        for (pattern, expected) in [
            ("^eth0$", Some("eth0")),
            ("^lan$", Some("lan")),
            (r"^bond0\.40$", Some("bond0.40")),
            ("enp1s0", Some("enp1s0")),
            ("^enp1", None),
            ("enp", None),
            ("^eth.$", None),
            ("^eth[0-9]+", None),
            ("^eth0$|^eth1$", None),
        ] {
            assert_eq!(only_link(pattern).as_deref(), expected, "{pattern}");
        }
    }
}
