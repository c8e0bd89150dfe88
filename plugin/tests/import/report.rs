//! The account of every object and setting.

use super::*;

#[test]
fn every_object_and_setting_is_in_the_report() {
    let others = object("v1", "ServiceAccount", "kube-vip", "")
        + &object("v1", "Service", "inner", "spec: {}");
    let notes = import(
        format!("{KUBE_VIP}---\n{METALLB}{others}").replace("192.0.2.64/27", "198.19.0.0/27"),
    )
    .2;
    for (fate, words) in [
        ("converted", "DaemonSet kube-vip-ds: address, cp_enable, lb_enable, lb_port, port,"),
        ("converted", "ConfigMap kubevip: data.cidr-team, data.range-global,"),
        ("converted", "Service team/guest: 192.0.2.70"),
        ("converted", "IPAddressPool public: spec.addresses, spec.autoAssign"),
        ("converted", "L2Advertisement office"),
        ("converted", "Community names"),
        ("converted", "BFDProfile fast"),
        ("irrelevant", "Deployment unrelated"),
        ("irrelevant", "ServiceAccount kube-vip"),
        ("irrelevant", "Service inner"),
    ] {
        assert_noted(&notes, fate, words);
    }
}

#[test]
fn a_note_that_is_true_of_several_pods_appears_once_and_names_them_all() {
    let pods = ["eth0", "eth1", "eth2"].map(|link| {
        pod(&[
            ("cp_enable", "true"),
            ("address", "192.0.2.40"),
            ("vip_interface", link),
            ("vip_retryperiod", "1"),
        ])
        .replace(r#""name":"kube-vip""#, &format!(r#""name":"on-{link}""#))
    });
    let (code, _, notes) = import(pods.concat());
    let lines: Vec<_> = notes.lines().filter(|line| line.contains("vip_retryperiod")).collect();
    assert_eq!((code, lines.len()), (0, 1), "{notes}");
    assert!(["on-eth0", "on-eth1", "on-eth2"].iter().all(|name| lines[0].contains(name)));
}

#[test]
fn an_object_that_configures_a_load_balancer_and_is_not_converted_is_lost() {
    for (version, kind, rest) in [
        ("cilium.io/v2alpha1", "CiliumBGPPeeringPolicy", "spec: {}"),
        ("cilium.io/v2", "CiliumBGPAdvertisement", "spec: {}"),
        ("cilium.io/v2", "CiliumLoadBalancerIpPool", "spec: {}"),
        ("v2", "CiliumLoadBalancerIPPool", "spec: {}"),
        ("v1", "service", "spec: {type: LoadBalancer}"),
        ("frrk8s.metallb.io/v1beta1", "FRRConfiguration", "spec: {}"),
        ("kustomize.toolkit.fluxcd.io/v1", "Kustomization", "spec: {path: ./metallb}"),
        ("v1", "ConfigMap", "data: {settings: 'vip_interface=eth0'}"),
        (
            "gateway.networking.k8s.io/v1",
            "Gateway",
            "spec: {addresses: [{type: IPAddress, value: 198.18.0.1}]}",
        ),
        ("metallb.io/v1beta1", "IPAddressPool", "spec: {addresses: [192.0.2.64/30]}"),
    ] {
        let (code, _, notes) =
            import(ranges("cidr-global: 192.0.2.64/28") + &object(version, kind, "it", rest));
        assert!(code == 3 && notes.contains(&format!("{kind} it")), "{kind}: {notes}");
    }
}
