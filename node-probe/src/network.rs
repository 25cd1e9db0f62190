//! RDMA network cards.

use gres_mapper::Port;

use crate::Probe;

const CARDS: &str = "/sys/class/infiniband";

impl Probe {
    /// Every port of every card, in PCI order. One whose state cannot be read counts as down.
    pub fn ports(&self) -> Vec<Port> {
        let names = self.names(CARDS).unwrap_or_default().into_iter();
        let mut cards: Vec<_> = names
            .map(|card| (self.linked_pci(&format!("{CARDS}/{card}/device")), card))
            .collect();
        cards.sort_by_key(|(pci, _)| *pci);
        let mut ports = Vec::new();
        for (pci, card) in cards {
            let locality = pci.map(|pci| self.locality(pci)).unwrap_or_default();
            // InfiniBand and RoCE cards are channel adapters. iWARP is "4: RNIC", and EFA "7: unspecified".
            let is_adapter = self
                .fact(&format!("{CARDS}/{card}/node_type"))
                .is_ok_and(|kind| kind == "1: CA");
            for number in self
                .numbered(&format!("{CARDS}/{card}/ports"), "")
                .unwrap_or_default()
            {
                let fact = |name: &str| {
                    self.fact(&format!("{CARDS}/{card}/ports/{number}/{name}"))
                        .unwrap_or_default()
                };
                let rate = fact("rate")
                    .split([' ', '.'])
                    .next()
                    .and_then(|rate| rate.parse().ok());
                let mut port = Port::new(&card, number, rate.unwrap_or(0));
                port.active = fact("state").starts_with("4:");
                port.infiniband = fact("link_layer") == "InfiniBand";
                port.foreign_transport = !is_adapter && !port.infiniband;
                port.locality = locality.clone();
                ports.push(port);
            }
        }
        ports
    }

    /// The network interfaces of a card, such as `ib0`.
    pub fn interfaces(&self, card: &str) -> Vec<String> {
        self.names(&format!("{CARDS}/{card}/device/net"))
            .unwrap_or_default()
    }
}
