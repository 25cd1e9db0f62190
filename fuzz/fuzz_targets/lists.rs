//! What parses must print as something that parses to the same.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use gres_mapper::{CpuSet, DeviceFile, GresSet, PciAddress, Request, SlurmVersion};
use slurm_conf::{expand, matches};

fn round_trip<T: FromStr + Display + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Request>(text);
    round_trip::<GresSet>(text);
    round_trip::<CpuSet>(text);
    round_trip::<PciAddress>(text);
    round_trip::<DeviceFile>(text);
    round_trip::<SlurmVersion>(text);
    if let Some(name) = expand(text).ok().and_then(|mut names| names.pop()) {
        assert_eq!(matches(text, &name), Ok(true));
    }
});
