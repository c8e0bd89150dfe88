//! The Holdfast operator. [`planner`] decides and does no I/O; [`daemon`] joins it to the API.

pub mod daemon;
pub mod planner;
