//! The messages that agents send each other through the tunnel for egress.

use holdfast_agent::egress::message::{Body, Claim, Message};

pub fn run(input: &[u8]) -> bool {
    let Some(message) = Message::decode(input) else { return false };
    assert_eq!(Message::decode(&message.encode()), Some(message));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let claim = Claim {
        address: [192, 0, 2, 50].into(),
        port_range: 1,
        held_for: Some(200),
        route_term: Some(1),
    };
    [Body::Ask, Body::Claims(vec![claim])]
        .map(|body| Message { key: 7, from: "n1".into(), body }.encode())
        .into()
}
