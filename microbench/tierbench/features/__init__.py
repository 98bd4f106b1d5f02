"""Each folder here holds one job that a user does: its public function, logic, result document and view."""
