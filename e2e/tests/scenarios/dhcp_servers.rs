//! DHCP servers that lose their leases, or give an address to another host.

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_e2e::lab::frames::{self, Tap};
use holdfast_e2e::lab::gateway::{DHCPD, DNSMASQ, KEA, leases};

use crate::prelude::*;

const RANGE: [&str; 2] = ["192.0.2.100", "192.0.2.145"];
/// Two minutes is dnsmasq's shortest lease.
const DNSMASQ_RANGE: &str = "dhcp-range=192.0.2.100,192.0.2.145,2m";
const SERVICES: [&str; 2] = ["web", "shop"];

/// The server forgets its leases twice: under the holder, and then before a new holder asks.
/// `granted` is what the server logs before an address that it leases.
fn a_loss_of_leases_renumbers_nothing(server: &str, start: impl Fn(&Lab), granted: &str) {
    let lab = without_proxy();
    start(&lab);
    lab.apply_pool("leased", "dhcp: {}");
    // The first address goes back to the server, so that a fresh choice would give another.
    for name in ["gone"].into_iter().chain(SERVICES) {
        lab.create_service(name, &annotated(""));
        lab.addresses_of(name);
    }
    lab.api.kubectl("delete service gone");
    let addresses = SERVICES.map(|name| lab.addresses_of(name).remove(0));
    for moves in [false, true] {
        let holders = addresses.each_ref().map(|address| lab.settled(&[address]));
        lab.run.kill(ROUTER, server);
        let grants =
            |address| lab.run.log(ROUTER, server).matches(&format!("{granted}{address}")).count();
        let before = addresses.each_ref().map(grants);
        start(&lab);
        for (address, holder) in addresses.iter().zip(&holders).filter(|_| moves) {
            lab.move_to(&[address], &lab.other_than(&[holder]));
        }
        within(seconds(100), "the server has leased the same addresses again", || {
            assert_eq!(SERVICES.map(|name| lab.api.published(name).concat()), addresses);
            addresses.iter().zip(before).all(|(address, old)| grants(address) > old).then_some(())
        });
    }
    for address in &addresses {
        lab.settled(&[address]);
        net::shell(ROUTER, &format!("ping -c1 -W2 -s20 {address}"));
    }
}

/// OpenWrt keeps its leases in memory, and so loses them in a power cut.
#[test]
fn dnsmasq_loses_its_leases_and_renumbers_nothing() {
    let start = |lab: &Lab| {
        tools::write("leases", "");
        lab.start_dnsmasq(DNSMASQ_RANGE);
    };
    scenario(|| a_loss_of_leases_renumbers_nothing(DNSMASQ, start, "DHCPACK(eth0) "));
}

#[test]
fn iscs_server_loses_its_leases_and_renumbers_nothing() {
    scenario(|| {
        a_loss_of_leases_renumbers_nothing(DHCPD, |lab| lab.start_dhcpd(RANGE, 20), "DHCPACK on ")
    });
}

#[test]
fn kea_loses_its_leases_and_renumbers_nothing() {
    scenario(|| {
        a_loss_of_leases_renumbers_nothing(KEA, |lab| lab.start_kea(RANGE, 20), ": lease ")
    });
}

#[test]
fn a_leased_address_is_defended_against_a_squatter_and_yielded_to_the_servers_new_client() {
    scenario(|| {
        let lab = without_proxy();
        lab.start_dnsmasq(DNSMASQ_RANGE);
        lab.apply_pool("leased", "dhcp: {}");
        lab.create_service("web", &annotated(""));
        let address = lab.addresses_of("web").remove(0);
        let holder = lab.settled(&[&address]);
        let target = address.parse().unwrap();
        let tap = Tap::open(CLIENT, LAN.link);
        let announcements = || {
            let is_one = |bytes: &&Vec<u8>| {
                frames::sender(bytes) == LAN.mac(&holder)
                    && codec::decode(bytes)
                        .is_some_and(|frame| frame.body == Body::Announce { target })
            };
            tap.frames().iter().filter(is_one).count()
        };
        let take = || {
            net::ip(CLIENT, &format!("addr add {address}/24 dev eth0"));
            let from = LAN.mac(CLIENT).try_into().unwrap();
            let to = holdfast_crds::Mac::BROADCAST;
            tap.send(&codec::encode(Frame { from, to, body: Body::Announce { target } }));
            lab.await_condition(Kind::Assignment, &address, "Ready", &["False", &LAN.mac(CLIENT)]);
            announcements();
        };
        // The announcements of the claim, and then those after the duplicate has gone, last 2 s.
        let stays = || throughout(seconds(3), "it stays", || lab.only(&holder, &[&address]));

        stays();
        let grants = || lab.run.log(ROUTER, DNSMASQ).matches("DHCPACK").count();
        let before = grants();
        take();
        until("the server confirms the lease", || grants() > before);
        stays();
        net::ip(CLIENT, &format!("addr del {address}/24 dev eth0"));
        lab.settled(&[&address]);
        stays();

        lab.run.kill(ROUTER, DNSMASQ);
        tools::write("leases", format!("4000000000 {} {address} * *\n", LAN.mac(CLIENT)));
        lab.start_dnsmasq(DNSMASQ_RANGE);
        take();
        until("the holder lets go", || lab.holders(&address).is_empty());
        assert_eq!(announcements(), 0, "the address was defended");
        let new = found("the Service has another address", || {
            lab.api.published("web").pop().filter(|new| *new != address)
        });
        lab.settled(&[&new]);
        assert!(
            [&address, &new]
                .iter()
                .all(|kept| leases().iter().any(|lease| lease.address == **kept))
        );
    });
}
