//! What a command is about, written in any of kubectl's ways.

use anyhow::bail;
use holdfast_crds::Address;

#[derive(Debug, PartialEq)]
pub enum Subject {
    Address(Address),
    Service { namespace: String, name: String },
    Pod { namespace: String, name: String },
    Node(String),
    Pool(String),
}

/// Takes an assignment's name too.
pub fn address(text: &str) -> Result<Address, String> {
    Address::from_name(text)
        .map_or_else(|| text.parse::<Address>().map_err(|error| error.to_string()), Ok)
}

/// Takes `node/NAME` too.
pub fn node(text: &str) -> Result<String, String> {
    match Subject::parse(text, None, "") {
        Ok(Subject::Node(name)) => Ok(name),
        _ => Ok(text.into()),
    }
}

impl Subject {
    /// Reads `NAME`, `NAMESPACE/NAME`, `KIND/NAME`, or `KIND` and then `NAME`.
    pub fn parse(first: &str, second: Option<&str>, namespace: &str) -> anyhow::Result<Self> {
        let namespaced = |text: &str| {
            let (namespace, name) = text.split_once('/').unwrap_or((namespace, text));
            (namespace.to_owned(), name.to_owned())
        };
        let service = |text: &str| {
            let (namespace, name) = namespaced(text);
            Self::Service { namespace, name }
        };
        let Some((kind, name)) = second.map(|name| (first, name)).or(first.split_once('/')) else {
            return Ok(address(first).map_or_else(|_| service(first), Self::Address));
        };
        Ok(match kind.to_lowercase().trim_end_matches(".holdfast.dev") {
            "service" | "services" | "svc" => service(name),
            "pod" | "pods" | "po" => {
                let (namespace, name) = namespaced(name);
                Self::Pod { namespace, name }
            }
            "node" | "nodes" | "no" | "vipnode" | "vipnodes" | "vn" => Self::Node(name.into()),
            "pool" | "pools" | "vippool" | "vippools" | "vp" | "vipp" => Self::Pool(name.into()),
            "address" | "vipassignment" | "vipassignments" | "vip" | "vipa" | "vips" => {
                Self::Address(address(name).map_err(anyhow::Error::msg)?)
            }
            _ if second.is_some() => bail!(
                "{kind} is no kind that Holdfast knows: write service, pod, node, pool or address"
            ),
            _ => service(first),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_is_read_in_each_of_its_spellings() {
        let service =
            |namespace: &str| Subject::Service { namespace: namespace.into(), name: "web".into() };
        let address = || Subject::Address("192.0.2.64".parse().unwrap());
        for (words, subject) in [
            ("web", Some(service("mine"))),
            ("shop/web", Some(service("shop"))),
            ("service web", Some(service("mine"))),
            ("svc/shop/web", Some(service("shop"))),
            ("192.0.2.64", Some(address())),
            ("vipassignment.holdfast.dev/192.0.2.64", Some(address())),
            ("pod/x", Some(Subject::Pod { namespace: "mine".into(), name: "x".into() })),
            ("Node n1", Some(Subject::Node("n1".into()))),
            ("pool/lan", Some(Subject::Pool("lan".into()))),
            ("deployment web", None),
        ] {
            let (first, second) = words
                .split_once(' ')
                .map_or((words, None), |(first, second)| (first, Some(second)));
            assert_eq!(Subject::parse(first, second, "mine").ok(), subject, "{words}");
        }
    }
}
