//! What a Service asks for, in Holdfast's words or in kube-vip's, MetalLB's and Cilium's.

use holdfast_cluster::view::Service;
use holdfast_crds::address::dns_name;
use holdfast_crds::{Address, Family, Mac, Problem, Reason, names};

use super::egress;

const KUBE_VIP_ADDRESSES: &str = "kube-vip.io/loadbalancerIPs";
const KUBE_VIP_IGNORE: &str = "kube-vip.io/ignore";
pub const KUBE_VIP_INTERFACE: &str = "kube-vip.io/serviceInterface";
const KUBE_VIP_HOSTNAME: &str = "kube-vip.io/loadbalancerHostname";
pub const KUBE_VIP_MAC: &str = "kube-vip.io/hwaddr";
const KUBE_VIP_LEASE: &str = "kube-vip.io/requestedIP";
/// The first octets of the MACs that Holdfast makes up for DHCP. No vendor's card has them.
pub const DHCP_MAC_PREFIX: [u8; 2] = [0x02, 0x48];
/// In each list, the first that is present wins.
const ADDRESSES: [&str; 6] = [
    names::ADDRESSES,
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
    KUBE_VIP_ADDRESSES,
    "lbipam.cilium.io/ips",
    "io.cilium/lb-ipam-ips",
];
const POOL: [&str; 3] =
    [names::POOL, "metallb.io/address-pool", "metallb.universe.tf/address-pool"];
const SHARING_KEY: [&str; 3] =
    [names::SHARING_KEY, "metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"];
const CILIUM_SHARING_KEY: [&str; 2] =
    ["lbipam.cilium.io/sharing-key", "io.cilium/lb-ipam-sharing-key"];
const CILIUM_SHARING_NAMESPACES: [&str; 2] =
    ["lbipam.cilium.io/sharing-cross-namespace", "io.cilium/lb-ipam-sharing-cross-namespace"];
/// The labels by which controllers mark the Services that they make for Gateways.
const GATEWAY_LABELS: [&str; 3] = [
    "gateway.networking.k8s.io/gateway-name",
    "gateway.envoyproxy.io/owning-gateway-name",
    "gateway.envoyproxy.io/owning-gatewayclass",
];

/// Which Services are Holdfast's to serve.
#[derive(Clone, Debug)]
pub struct Classes {
    pub classless: bool,
    /// The classes that are served beside Holdfast's own.
    pub others: Vec<String>,
}

impl Default for Classes {
    fn default() -> Self {
        Self { classless: true, others: Vec::new() }
    }
}

impl Classes {
    pub fn serve(&self, service: &Service) -> bool {
        let class = match &service.spec.load_balancer_class {
            None => self.classless,
            Some(class) => class == names::CLASS || self.others.contains(class),
        };
        let ignored =
            annotation(service, &[KUBE_VIP_IGNORE]).is_some_and(|(_, value)| value == "true");
        class
            && !ignored
            && service.spec.kind == "LoadBalancer"
            && service.metadata.deletion_timestamp.is_none()
    }
}

fn annotation<'a>(service: &'a Service, keys: &[&'static str]) -> Option<(&'static str, &'a str)> {
    keys.iter().find_map(|key| {
        Some((*key, service.metadata.annotations.get(*key)?.trim()))
            .filter(|(_, value)| !value.is_empty())
    })
}

pub fn pool(service: &Service) -> Option<&str> {
    Some(annotation(service, &POOL)?.1)
}

pub fn sharing_key(service: &Service) -> Option<&str> {
    Some(annotation(service, &SHARING_KEY).or_else(|| annotation(service, &CILIUM_SHARING_KEY))?.1)
}

/// Cilium's sharing key reaches only the namespaces that the Service lists.
fn key_reaches(service: &Service, other: &Service) -> bool {
    let namespace = other.metadata.namespace.as_str();
    let lists = |(_, list): (&str, &str)| {
        list.split(',').any(|name| ["*", namespace].contains(&name.trim()))
    };
    service.metadata.namespace == namespace
        || annotation(service, &SHARING_KEY).is_some()
        || annotation(service, &CILIUM_SHARING_NAMESPACES).is_some_and(lists)
}

pub fn is_for_gateway(service: &Service) -> bool {
    GATEWAY_LABELS.iter().any(|label| service.metadata.labels.contains_key(*label))
}

pub fn external_ips(service: &Service) -> impl Iterator<Item = Address> {
    service.spec.external_ips.iter().flat_map(|text| text.parse())
}

/// The addresses that the Service had when the operator last wrote to it. A copy under another name
/// has had none.
pub fn last_addresses(service: &Service) -> Vec<Address> {
    let value =
        annotation(service, &[names::LAST_ADDRESSES]).and_then(|(_, value)| value.split_once('='));
    let list = value.filter(|(key, _)| *key == service.key()).map_or("", |(_, list)| list);
    list.split(',').take(2).filter_map(|text| text.parse().ok()).collect()
}

/// The value of the annotation that [`last_addresses`] reads.
pub fn spell_last_addresses(service: &Service, addresses: &[Address]) -> Option<String> {
    Some(format!("{}={}", service.key(), names::address_list(addresses.iter().copied())?))
}

/// The first of the Service's annotations that looks as if Holdfast acted on it, and has no effect.
pub fn idle_annotation(service: &Service) -> Option<Problem> {
    let mut known = vec![
        names::ADDRESSES,
        names::POOL,
        names::SHARING_KEY,
        names::HOSTNAME,
        names::DHCP_MAC,
        names::UPNP,
    ];
    known.extend(egress::OWN_ANNOTATIONS);
    let is_unknown = |key: &&String| {
        key.starts_with("holdfast.dev/")
            && !known.contains(&key.as_str())
            && *key != names::LAST_ADDRESSES
    };
    if let Some(key) = service.metadata.annotations.keys().find(is_unknown) {
        let message = format!(
            "the annotation {key} has no effect: use one of {}, or remove it",
            known.join(", ")
        );
        return Some(Reason::UnknownAnnotation.because(message));
    }
    let invalid = |(key, value): (&str, &str), cure: &str| {
        Reason::InvalidRequest
            .because(format!("{key}: {:?} has no effect: {cure}", format!("{value:.100}")))
    };
    if let Some(given) = annotation(service, &[names::HOSTNAME, KUBE_VIP_HOSTNAME])
        && hostname(service).is_none()
    {
        return Some(invalid(given, "use letters, digits, hyphens and dots"));
    }
    if let Some(given) = annotation(service, &[names::DHCP_MAC])
        && dhcp_mac(service).is_none()
    {
        return Some(invalid(given, "give a MAC that begins with 02:48"));
    }
    let is_switch =
        |value: &str| ["true", "false"].iter().any(|word| value.eq_ignore_ascii_case(word));
    if let Some(given) = annotation(service, &[names::UPNP]).filter(|(_, value)| !is_switch(value))
    {
        return Some(invalid(given, "give true or false"));
    }
    families(service)
        .iter()
        .flat_map(|family| egress::of_service(service, *family, None).mistakes)
        .next()
}

/// kube-vip has no sharing key: Services that repeat an address in its annotation share it.
pub fn agree_to_share(one: &Service, other: &Service, address: Address) -> bool {
    let repeats = |service| {
        annotation(service, &[KUBE_VIP_ADDRESSES])
            .is_some_and(|(_, list)| list.split(',').any(|text| text.parse() == Ok(address)))
    };
    let have_one_key = sharing_key(one).is_some() && sharing_key(one) == sharing_key(other);
    (have_one_key && key_reaches(one, other) && key_reaches(other, one))
        || (repeats(one) && repeats(other))
}

/// Whether one of kube-vip's annotations means to Holdfast what it does to kube-vip.
pub fn is_honoured(key: &str) -> bool {
    [
        KUBE_VIP_ADDRESSES,
        KUBE_VIP_IGNORE,
        KUBE_VIP_INTERFACE,
        names::KUBE_VIP_HOST,
        names::KUBE_VIP_UPNP,
    ]
    .contains(&key)
        || [KUBE_VIP_HOSTNAME, KUBE_VIP_MAC, KUBE_VIP_LEASE].contains(&key)
        || egress::KUBE_VIP_ANNOTATIONS.contains(&key)
}

/// The link that the Service names. `auto` asks for the default.
pub fn interface(service: &Service) -> Option<&str> {
    Some(annotation(service, &[KUBE_VIP_INTERFACE])?.1).filter(|name| *name != "auto")
}

/// Whether something may be reading `kube-vip.io/vipHost` on it.
pub fn comes_from_kube_vip(service: &Service) -> bool {
    service.metadata.annotations.keys().any(|key| key.starts_with("kube-vip.io/"))
}

pub fn families(service: &Service) -> &[Family] {
    if service.spec.ip_families.is_empty() { &[Family::IPv4] } else { &service.spec.ip_families }
}

/// The name that the Service has chosen for dynamic DNS.
pub fn hostname(service: &Service) -> Option<String> {
    dns_name(annotation(service, &[names::HOSTNAME, KUBE_VIP_HOSTNAME])?.1)
}

/// Any other MAC could be that of a host, whose lease the Service would then renew or release.
pub fn dhcp_mac(service: &Service) -> Option<Mac> {
    let mac = Mac::try_from(annotation(service, &[names::DHCP_MAC])?.1.to_owned()).ok()?;
    mac.0.starts_with(&DHCP_MAC_PREFIX).then_some(mac)
}

/// The MAC and the client identifier with which kube-vip has leased the Service's address.
pub fn kube_vips_client(service: &Service) -> Option<(Mac, Option<String>)> {
    let mac =
        Mac::try_from(annotation(service, &[KUBE_VIP_MAC])?.1.split(',').next()?.trim().to_owned())
            .ok()?;
    let id = annotation(service, &[KUBE_VIP_HOSTNAME])
        .map(|(_, name)| name)
        .filter(|name| dns_name(name).is_some());
    Some((mac, id.map(String::from)))
}

pub fn kube_vips_lease(service: &Service) -> impl Iterator<Item = Address> {
    annotation(service, &[KUBE_VIP_LEASE])
        .into_iter()
        .flat_map(|(_, list)| list.split(','))
        .flat_map(str::parse)
}

/// The addresses that a Service asks for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub addresses: Vec<Address>,
    /// A DNS name, for the families that the other two leave open.
    pub name: Option<String>,
    /// The families for which it asks for DHCP.
    pub leased: Vec<Family>,
}

pub fn read(service: &Service) -> Result<Request, Problem> {
    let field = service
        .spec
        .load_balancer_ip
        .as_deref()
        .filter(|ip| !ip.is_empty())
        .map(|ip| ("spec.loadBalancerIP", ip));
    let mut request = Request::default();
    let mut given = Vec::new();
    let Some((source, list)) = annotation(service, &ADDRESSES).or(field) else {
        return Ok(request);
    };
    for text in list.split(',').map(str::trim).filter(|text| !text.is_empty()) {
        let quoted: String = text.chars().take(100).collect();
        let refuse = |cause: &str| {
            Err(Reason::InvalidRequest.because(format!("{source}: {quoted:?} {cause}")))
        };
        let Ok(address) = text.parse::<Address>() else {
            match dns_name(text) {
                Some(name) if request.name.is_none() => request.name = Some(name),
                Some(_) => {
                    return refuse("is a second DNS name: give one, with a record for each family");
                }
                None => {
                    return refuse(
                        "is not an IP address or a DNS name: give one address per family, joined by a comma",
                    );
                }
            }
            continue;
        };
        if !families(service).contains(&address.family()) {
            return refuse(
                "is of a family that the Service lacks: change ipFamilies or the address",
            );
        }
        if given.contains(&address.family()) {
            return refuse("is the second address of its family: give one per family");
        }
        given.push(address.family());
        if address.0.is_unspecified() {
            request.leased.push(address.family());
        } else {
            request.addresses.push(address);
        }
    }
    Ok(request)
}
