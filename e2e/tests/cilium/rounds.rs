//! Random faults in the users' layout. `SEED` chooses them, and `ROUNDS` their number.

use holdfast_e2e::lab::cilium::{CiliumLab, Mode, Settings, outside};
use holdfast_e2e::lab::judge::Traffic;
use holdfast_e2e::lab::net::LAN;
use holdfast_e2e::lab::wait::{millis, seconds, until};
use holdfast_e2e::lab::{AGENT, API_VIPS};

use crate::layout::lose_the_api_and_the_holder;
use crate::shared::{NODES, assert_only_source};
use crate::{FLAVOUR, cilium_scenario};

const VIP: &str = API_VIPS[0];

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The holder is cut off for this many seconds, heals, and may get the address back.
    Cut {
        length: u64,
        move_back: bool,
    },
    CutInApiOutage,
    Move,
    RestartAgent {
        length: u64,
    },
    RestartCilium,
}

impl Fault {
    fn random(random: &mut fastrand::Rng) -> Self {
        match random.u8(..10) {
            0..4 => Self::Cut {
                length: [1, 3, 8, 30][random.usize(..4)],
                move_back: random.u8(..3) > 0,
            },
            4 => Self::CutInApiOutage,
            5..7 => Self::Move,
            // After 20 s the address lapses.
            7..9 => Self::RestartAgent { length: [0, 5, 25][random.usize(..3)] },
            _ => Self::RestartCilium,
        }
    }

    fn strike(self, cluster: &CiliumLab, holder: &str, node: &str) {
        let lab = &cluster.lab;
        match self {
            Self::Cut { length, move_back } => {
                if lab.operators().iter().any(|host| host == holder) {
                    lab.lead_from(holder);
                }
                cluster.cut(holder);
                std::thread::sleep(seconds(length));
                cluster.heal(holder);
                if move_back {
                    lab.move_when_eligible(VIP, holder);
                }
            }
            Self::CutInApiOutage => {
                lose_the_api_and_the_holder(cluster);
                NODES.iter().for_each(|node| lab.start_api_server(node));
            }
            Self::Move => lab.move_when_eligible(VIP, &lab.other_than(&[holder, node])),
            Self::RestartAgent { length } => {
                lab.run.kill(node, AGENT);
                std::thread::sleep(seconds(length));
                lab.run.start(node, AGENT);
                lab.await_ready(node, AGENT);
            }
            Self::RestartCilium => {
                cluster.stop_cilium(node);
                cluster.start_cilium(node);
            }
        }
    }
}

fn number(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect("it is a number"))
}

fn each_round_ends_with_traffic_flowing_and_every_cilium_alive(admission: bool) {
    let settings = Settings { admission, ..Settings::of_users(Mode::BpfRouting) };
    let cluster = CiliumLab::start(FLAVOUR, settings);
    cluster.follow_control_plane();
    outside::await_source(&NODES, VIP);
    outside::forget();
    let streams = NODES.map(|node| outside::stream(node, VIP, millis(50)));
    let mut random = fastrand::Rng::with_seed(number("SEED", 1));
    for round in 1..=number("ROUNDS", 50) {
        let fault = Fault::random(&mut random);
        let holder = cluster.lab.settled(&[VIP]);
        let node = if random.bool() { &holder } else { NODES[random.usize(..3)] };
        println!("round {round}: {fault:?} with the address on {holder}, and {node} drawn");
        fault.strike(&cluster, &holder, node);
        cluster.lab.settled(&[VIP]);
        streams.iter().for_each(Traffic::await_answers);
        outside::await_source(&NODES, VIP);
        assert_only_source(VIP);
        for node in NODES {
            until(&format!("the other pod of {node} is answered"), || {
                outside::source_of_other_pod(node, VIP).is_some()
            });
        }
        let own = NODES.map(|node| LAN.ips(node)[0].to_string());
        assert_eq!(outside::sources_of_other_pods(), own.into());
        assert_eq!(cluster.lab.run.crashed(), []);
    }
}

#[test]
fn fifty_random_faults_with_the_admission_policy() {
    cilium_scenario(|| each_round_ends_with_traffic_flowing_and_every_cilium_alive(true));
}

/// Several outages of the API in a row can still make a Cilium exit: see docs/cilium.md.
#[test]
fn fifty_random_faults_without_it() {
    cilium_scenario(|| each_round_ends_with_traffic_flowing_and_every_cilium_alive(false));
}
