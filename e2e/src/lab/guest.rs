//! A machine with Debian's 6.1 kernel, under qemu's emulation. The guest is on the LAN and the
//! management network, has no disk, and reads this machine's programs through a read-only share.
//! `e2e/kernels/init` is its first process.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use crate::lab::net::{self, LAN, MANAGEMENT, SWITCH};
use crate::lab::processes::Processes;
use crate::lab::sandbox::WORK;
use crate::lab::{tools, wait};

/// Where the guest runs whatever it is sent. The port is reachable only inside the sandbox.
const SHELL: &str = "198.51.100.200:23";
const END: &str = "exit-status=";

pub struct Guest<'a>(&'a Processes);

impl<'a> Guest<'a> {
    pub fn boot(run: &'a Processes) -> Self {
        let root =
            tools::find("lab-qemu").ancestors().nth(3).unwrap().join("guest").display().to_string();
        let scripts = tools::repository().join("e2e/kernels").display().to_string();
        net::shell(SWITCH, &format!("'{scripts}/initramfs' '{root}' {WORK}/boot"));
        let mut qemu = tools::command("lab-qemu");
        qemu.args([
            "-nodefaults",
            "-nographic",
            "-serial",
            "stdio",
            "-no-reboot",
            "-m",
            "2048",
            "-smp",
            "2",
            "-cpu",
            "max",
        ]);
        qemu.args([
            "-kernel",
            &format!("{WORK}/boot/kernel"),
            "-initrd",
            &format!("{WORK}/boot/initramfs"),
        ]);
        qemu.args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off"]);
        for (tag, path, access) in
            [("host", "/", ",readonly=on"), ("debian", &root, ",readonly=on"), ("lab", WORK, "")]
        {
            qemu.args([
                "-virtfs",
                &format!(
                    "local,path={path},mount_tag={tag},security_model=none,multidevs=remap{access}"
                ),
            ]);
        }
        for segment in [LAN, MANAGEMENT] {
            let tap = segment.port("guest");
            net::ip(
                SWITCH,
                &format!("tuntap add {tap} mode tap\nlink set {tap} master {} up", segment.bridge),
            );
            qemu.args(["-netdev", &format!("tap,id={tap},ifname={tap},script=no,downscript=no")]);
            qemu.args(["-device", &format!("virtio-net-pci,netdev={tap},romfile=")]);
        }
        run.launch(SWITCH, "guest", qemu);
        let guest = Self(run);
        wait::within(wait::seconds(240), "the guest has started", || guest.try_shell("true").ok());
        guest
    }

    /// Both outputs, as an error if a command failed.
    pub fn try_shell(&self, commands: &str) -> Result<String, String> {
        assert!(self.0.crashed().is_empty(), "a program has ended: {:?}", self.0.crashed());
        let exchange = || {
            let mut stream = TcpStream::connect_timeout(&SHELL.parse().unwrap(), wait::seconds(2))?;
            stream.set_read_timeout(Some(wait::seconds(120)))?;
            let script = format!(
                "exec 2>&1; set -e; trap 'echo; echo {END}$?' EXIT\n{{\n{commands}\n}} </dev/null\nexit\n"
            );
            stream.write_all(script.as_bytes())?;
            let mut output = String::new();
            // A program that the commands leave running may keep the connection open.
            for line in BufReader::new(stream).lines() {
                match line?.as_str() {
                    end if end.starts_with(END) => {
                        return Ok(if end == format!("{END}0") { Ok(output) } else { Err(output) });
                    }
                    "" => {}
                    line => output += &format!("{line}\n"),
                }
            }
            Ok(Err(output))
        };
        exchange().map_err(|error: std::io::Error| error.to_string())?
    }

    #[track_caller]
    pub fn shell(&self, commands: &str) -> String {
        self.try_shell(commands)
            .unwrap_or_else(|output| panic!("`{commands}` failed in the guest:\n{output}"))
    }
}
