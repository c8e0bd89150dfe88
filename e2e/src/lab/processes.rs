//! The programs that run on the lab's hosts. Each can be killed, frozen and started again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::lab::net;
use crate::lab::sandbox::WORK;

struct Process {
    command: Command,
    child: Option<Child>,
}

#[derive(Default)]
pub struct Processes(Mutex<BTreeMap<(String, String), Process>>);

/// What a process has used so far.
pub struct Usage {
    /// The most memory that has ever been resident.
    pub peak_kib: u64,
    pub resident_kib: u64,
    /// The part of the resident memory that is no copy of a file. The kernel may drop the rest at
    /// any time.
    pub own_kib: u64,
    pub cpu: Duration,
    pub open_files: usize,
}

fn log_path(host: &str, name: &str) -> String {
    format!("{WORK}/{host}-{name}.log")
}

impl Processes {
    fn all(&self) -> MutexGuard<'_, BTreeMap<(String, String), Process>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<T>(&self, host: &str, name: &str, work: impl FnOnce(&mut Process) -> T) -> T {
        let hint = if host == net::API_HOST {
            ": to disturb it, give the lab's Setup `own_api`"
        } else {
            ""
        };
        work(
            self.all()
                .get_mut(&(host.into(), name.into()))
                .unwrap_or_else(|| panic!("{host} has no {name}{hint}")),
        )
    }

    /// Makes a program known without starting it.
    pub fn define(&self, host: &str, name: &str, command: Command) {
        let old = self.all().insert((host.into(), name.into()), Process { command, child: None });
        assert!(old.is_none_or(|old| old.child.is_none()), "{name} still runs on {host}");
    }

    pub fn launch(&self, host: &str, name: &str, command: Command) {
        self.define(host, name, command);
        self.start(host, name);
    }

    /// Starts the program unless it runs.
    pub fn start(&self, host: &str, name: &str) {
        self.with(host, name, |Process { command, child }| {
            let log = File::options().create(true).append(true).open(log_path(host, name)).unwrap();
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
            child.get_or_insert_with(|| net::on(host, || command.spawn().unwrap()));
        });
    }

    /// The variable takes effect at the program's next start.
    pub fn set_variable(&self, host: &str, name: &str, variable: &str, value: &str) {
        self.with(host, name, |process| _ = process.command.env(variable, value));
    }

    pub fn id(&self, host: &str, name: &str) -> Option<u32> {
        self.with(host, name, |process| process.child.as_ref().map(Child::id))
    }

    pub fn signal(&self, host: &str, name: &str, signal: Signal) {
        if let Some(id) = self.id(host, name) {
            kill(Pid::from_raw(id as i32), signal).unwrap();
        }
    }

    fn end(&self, host: &str, name: &str, signal: Signal) {
        self.signal(host, name, signal);
        if let Some(mut child) = self.with(host, name, |process| process.child.take()) {
            child.wait().unwrap();
        }
    }

    pub fn stop(&self, host: &str, name: &str) {
        self.end(host, name, Signal::SIGTERM);
    }

    pub fn kill(&self, host: &str, name: &str) {
        self.end(host, name, Signal::SIGKILL);
    }

    pub fn freeze(&self, host: &str, name: &str) {
        self.signal(host, name, Signal::SIGSTOP);
    }

    pub fn thaw(&self, host: &str, name: &str) {
        self.signal(host, name, Signal::SIGCONT);
    }

    /// Each program's host and name.
    pub fn list(&self) -> Vec<(String, String)> {
        self.all().keys().cloned().collect()
    }

    pub fn names_on(&self, host: &str) -> Vec<String> {
        self.list().into_iter().filter(|key| key.0 == host).map(|key| key.1).collect()
    }

    /// The programs that have ended without being told to.
    pub fn crashed(&self) -> Vec<(String, String)> {
        let ended = |process: &mut Process| {
            process.child.as_mut().is_some_and(|child| child.try_wait().unwrap().is_some())
        };
        self.all()
            .iter_mut()
            .filter_map(|(key, process)| ended(process).then(|| key.clone()))
            .collect()
    }

    pub fn log(&self, host: &str, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(log_path(host, name)).unwrap_or_default()).into_owned()
    }

    pub fn print_log(&self, host: &str, name: &str, lines: usize) {
        let log = self.log(host, name);
        let end = self.with(host, name, |process| process.child.as_mut()?.try_wait().ok()?);
        eprintln!(
            "--- {name} on {host}{}",
            end.map(|status| format!(", which has ended ({status})")).unwrap_or_default()
        );
        for line in log.lines().skip(log.lines().count().saturating_sub(lines)) {
            eprintln!("{line:.400}");
        }
    }

    pub fn usage(&self, host: &str, name: &str) -> Usage {
        let id = self.id(host, name).expect("it runs");
        let dir = format!("/proc/{id}");
        let status = fs::read_to_string(format!("{dir}/status")).unwrap();
        let kib = |field: &str| {
            status
                .split_once(field)
                .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok())
                .unwrap()
        };
        Usage {
            peak_kib: kib("VmHWM:"),
            resident_kib: kib("VmRSS:"),
            own_kib: kib("RssAnon:"),
            cpu: nix::time::clock_getcpuclockid(Pid::from_raw(id as i32))
                .and_then(|clock| clock.now())
                .unwrap()
                .into(),
            open_files: fs::read_dir(format!("{dir}/fd")).unwrap().count(),
        }
    }
}
