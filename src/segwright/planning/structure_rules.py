from segwright.planning.plan import Plan


def coming_cost(plan: Plan) -> float:
    return plan.final_cost_factor
