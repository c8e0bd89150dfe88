//! From an API server's death to the next good request through the control plane's address.

use std::time::Instant;

use super::{Times, pause_at_random, row};
use crate::lab::{API_PORT, API_SERVER, API_VIPS, Setup};
use crate::net::CLIENT;
use crate::traffic;
use crate::wait::{self, seconds};

/// Enough good requests in a row to have been through every backend twice.
const IN_A_ROW: usize = 6;

pub fn server_dies() {
    let lab = Setup { control_plane: true, proxy: None, ..Setup::default() }.start();
    let (vip, front) = (API_VIPS[0], traffic::at(API_VIPS[0], API_PORT));
    for (balance, what) in [(false, "the address moves"), (true, "load balancing takes the server out")] {
        lab.apply_pool("api", &format!("controlPlane: {{addresses: [{vip}], loadBalance: {balance}}}"));
        let mut returns = Vec::new();
        let round = |_| {
            // A standby takes over only when its own server has been ready for five seconds.
            pause_at_random(seconds(6));
            let holder = lab.settled(&[vip]);
            let killed = Instant::now();
            lab.run.kill(&holder, API_SERVER);
            let good_since = wait::found("requests succeed", || {
                let start = Instant::now();
                (0..IN_A_ROW).all(|_| lab.is_ready_at(CLIENT, front)).then_some(start)
            });
            lab.run.start(&holder, API_SERVER);
            wait::until("the server is ready", || lab.is_api_ready(&holder));
            let ready = Instant::now();
            wait::until("it is a backend again", || {
                !lab.api.assignment(vip)["status"]["backends"].to_string().contains("false")
            });
            returns.push(ready.elapsed());
            good_since - killed
        };
        row(&format!("The holder's API server dies and {what}"), (0..7).map(round).collect::<Times>());
        if balance {
            row("A server that is ready again is a backend", returns.into_iter().collect::<Times>());
        }
    }
}
