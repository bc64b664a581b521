"""Graph in, callable out: simplify, schedule, emit. It owns the loop and knows no calculus."""
