"""The record of what a model computes, with its schedule and its interpreter."""
