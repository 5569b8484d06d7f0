"""What a patch is, which ones an engine gets, and how they come off."""
