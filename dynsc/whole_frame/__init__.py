"""Whole-frame measures of video quality, to report beside the subject metrics: VBench-style, FVD and IS."""
