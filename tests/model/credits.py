"""One subject's credits, the slow way: every grant is kept, and looked at on every read."""

from dataclasses import dataclass

from tests.model.windows import NEVER


@dataclass(eq=False)
class Grant:
    id: str
    usd: int
    granted_at: int
    expires_at: float = NEVER
    left: int = 0
    revoked: bool = False


class Account:
    """A payment is a list of the grant that paid one micro-dollar each, or None for the overdraft."""

    def __init__(self, tally):
        self.tally, self.grants, self.barred = tally, {}, set()
        self.overdraft, self.repayments = 0, []

    def valid(self, at):
        usable = [each for each in self.grants.values() if each.left and not each.revoked]
        return sorted((each for each in usable if each.expires_at > at), key=lambda each: each.expires_at)

    def balance(self, now):
        return sum(each.left for each in self.valid(now)) - self.overdraft

    def _take(self, amount, valid_at):
        payment = []
        while len(payment) < amount and (grants := self.valid(valid_at)):
            grants[0].left -= 1
            payment.append(grants[0])
        return payment

    def _repay(self, now):
        payment = self._take(self.overdraft, now)
        self.overdraft -= len(payment)
        self.repayments += payment
        self.tally["credits: an overdraft was repaid"] += bool(payment)

    def knows(self, grant_id):
        return grant_id in self.grants or grant_id in self.barred

    def grant(self, grant_id, usd, now, expires_at):
        self.grants[grant_id] = Grant(grant_id, usd, now, expires_at, left=usd)
        self._repay(now)

    def revoke(self, grant_id):
        if grant_id in self.grants:
            self.grants[grant_id].revoked = True
        else:
            self.barred.add(grant_id)

    def pay(self, amount, began, now, may_overdraw):
        payment = self._take(amount, began)
        self.tally["credits: paid"] += bool(payment)
        self.tally["credits: paid by several grants"] += len(set(payment)) > 1
        self.tally["credits: paid by a grant that has expired"] += any(g.expires_at <= now for g in payment)
        short = amount - len(payment)
        self.tally["credits: overrun stayed in the windows"] += bool(short and not may_overdraw)
        if may_overdraw:
            self.overdraft += short
            payment += [None] * short
        return payment

    def refund(self, payment, now):
        """An overdraft that has been repaid since goes back to the grants that last repaid one."""
        for grant in payment:
            if grant is None and self.overdraft:
                self.overdraft -= 1
            else:
                (grant or self.repayments.pop()).left += 1
        self.tally["credits: refunded"] += bool(payment)
        self._repay(now)
