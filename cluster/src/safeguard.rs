//! The safety rules, by name. The simulation switches each off in turn, to show that its checks
//! notice. The programs have no way to switch one off.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub enum Safeguard {
    /// Ask whether anyone has an address before claiming it.
    AskFirst,
    /// Ask the kernels too, by echo: their agents may be frozen.
    AskKernels,
    /// Claim only while a witness answers.
    Witness,
    /// Believe an ARP answer only once it is confirmed by unicast.
    ConfirmByUnicast,
    /// Do not renew an address that has lapsed, or that was lost during a pause.
    Lapse,
    /// Adopt the addresses found at the start.
    Adopt,
    /// Give a planned holder time to claim.
    MoveGrace,
    /// Let one of two holders go.
    ResolveConflicts,
    /// Tell an old holder and its standbys on the wire that the plan has changed.
    TellOnWire,
    /// Read an assignment afresh before adding its label.
    CheckBeforeLabel,
    /// Write the old holder's Node before naming a new holder.
    Fence,
    /// Add no label that has been handed over to a stand-in.
    HeedLabelTransfer,
    /// Write that stand-in's Node before any other node may have the label.
    FenceHeir,
    /// Confirm a stand-in with no witness only if the holder does not contest it.
    Contest,
    /// Age Leases only during unbroken contact with the API.
    LeaseContact,
    /// Keep a freed address until the nodes in its plan have let go.
    ReserveFreed,
    /// Claim no address by a plan that has not been confirmed for longer than that reservation.
    DoubtOldPlans,
    /// Give any host half a second to answer before a first claim.
    SlowFirstClaim,
    /// Wait for the other nodes' answers before a claim, unless it is certainly this node's turn.
    AwaitRivals,
    /// Wait longer before a takeover on a link that keeps giving false alarms.
    Damp,
    /// Keep a standby that looks unhealthy until a better one replaces it.
    KeepStandbys,
    /// Move nothing while many nodes look unhealthy at once.
    HoldMoves,
}

impl Safeguard {
    pub const EACH: &[Self] = <Self as strum::VariantArray>::VARIANTS;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Safeguards {
    off: Option<Safeguard>,
}

impl Safeguards {
    pub const ALL: Self = Self { off: None };

    pub fn without(safeguard: Safeguard) -> Self {
        Self { off: Some(safeguard) }
    }

    pub fn has(self, safeguard: Safeguard) -> bool {
        self.off != Some(safeguard)
    }
}
