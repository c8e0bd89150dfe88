#![no_main]

use holdfast_fuzz::{dhcp, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds("dhcp", &dhcp::seeds()), |input: &[u8]| {
    dhcp::run(input);
});
