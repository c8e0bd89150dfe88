#![no_main]

use holdfast_fuzz::{frames, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds("frames", &frames::seeds()), |input: &[u8]| {
    frames::run(input);
});
