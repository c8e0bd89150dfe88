//! The agent's batches of renewals, against the real kernel.

use holdfast_agent::dataplane::Audience;
use holdfast_agent::linux::kernel::Kernel;
use holdfast_agent::model::network::Placement;
use holdfast_crds::Address;
use holdfast_crds::pool::Attach;
use tokio::time::{sleep, timeout};

use crate::prelude::*;

/// The seconds that each of Holdfast's addresses has left.
fn lifetimes() -> Vec<u64> {
    let links: Value =
        serde_json::from_str(&net::shell(SWITCH, "ip -json address show dynamic")).unwrap();
    let addresses = items(&links).into_iter().flat_map(|link| items(&link["addr_info"]));
    addresses.filter_map(|address| address["valid_life_time"].as_u64()).collect()
}

#[test]
fn many_addresses_are_renewed_without_reading_the_network_and_a_refusal_is_noticed() {
    scenario(|| {
        net::ip(SWITCH, "link set lo up\nlink add one index 7 type veth peer name other");
        // On a node with no IPv6 address of its own, those of Holdfast would be routes.
        net::ip(SWITCH, "addr add 2001:db8::1/128 dev lo");
        let pair = |number: u16| {
            [format!("198.18.{}.{}", number / 256, number % 256), format!("2001:db8::1:{number:x}")]
                .map(|text| text.parse::<Address>().unwrap())
        };
        let addresses: Vec<_> = (1..=500).flat_map(pair).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let mut kernel = Kernel::open().await.unwrap();
            for (place, &address) in addresses.iter().enumerate() {
                let attach = if place == 100 { Attach::Link } else { Attach::Loopback };
                kernel.add(Placement { address, link: 7, attach }, Audience::Pods).await.unwrap();
            }
            while timeout(millis(100), kernel.changed()).await.is_ok() {}
            sleep(seconds(5)).await;
            let longest = lifetimes().into_iter().max().unwrap();

            assert!(kernel.renew(&addresses).await);
            let renewed = lifetimes().into_iter().filter(|left| *left > longest).count();
            assert_eq!(renewed, addresses.len());
            assert!(
                timeout(millis(100), kernel.changed()).await.is_err(),
                "the events have called for a reading of the network"
            );

            net::ip(SWITCH, "link delete one");
            assert!(
                timeout(seconds(10), kernel.changed()).await.is_ok(),
                "other programs' changes are still heard"
            );
            assert!(!kernel.renew(&addresses).await, "one address has lost its link");
            assert!(
                kernel.renew(&addresses[..100]).await,
                "the refusal is not held against the next batch"
            );
        });
    });
}
